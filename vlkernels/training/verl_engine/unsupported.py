"""verl's settings that need more of the model than a pack gives. An engine sees them only in its batches."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

if TYPE_CHECKING:
    from verl.workers.engine_workers import ActorRolloutRefWorker

_NEEDS_LOGITS = "{} is set, and needs more of the model than log-probs and entropies"
_BATCH_FLAGS = ("calculate_sum_pi_squared", "distillation_use_topk", "enable_routing_replay")

worker_reasons: list[str] = []  # why the engines that this process builds from now on must be stock


def read_worker(worker: "ActorRolloutRefWorker") -> None:
    """Look at a worker before it builds its engines, so that they can be stock from the start."""
    worker_reasons[:] = _reasons_of(worker)


def reason_in_batch(data: TensorDict) -> str | None:
    """Find the same settings in a batch, for a worker that is driven by a program of the user's own."""
    if asked := [name for name in _BATCH_FLAGS if tu.get(data, name)]:
        return _NEEDS_LOGITS.format(asked[0])
    if isinstance(temperature := tu.get(data, "temperature"), Tensor | list) or not temperature > 0:
        return "the temperature is not one positive number for the whole batch"
    return None


def _reasons_of(worker: "ActorRolloutRefWorker") -> Iterator[str]:
    if worker.config.actor.get("calculate_sum_pi_squared"):
        yield _NEEDS_LOGITS.format("actor.calculate_sum_pi_squared")
    if worker.enable_routing_replay:
        yield _NEEDS_LOGITS.format("router_replay.mode")
    if worker.distillation_enabled:
        from verl.utils.config import omega_conf_to_dataclass

        loss = omega_conf_to_dataclass(worker.distillation_config.distillation_loss)
        if loss.loss_settings.use_topk:
            yield _NEEDS_LOGITS.format(f"distillation's loss_mode {loss.loss_mode}")
    if not (temperature := worker.config.rollout.get("temperature", 1)) > 0:
        yield f"rollout.temperature is {temperature}, and a pack needs a positive one"
