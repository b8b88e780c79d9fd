"""What our FSDP2 and Megatron engines have in common.

verl's own `forward_backward_batch` still runs: it counts the tokens, cuts the micro-batches, drives the schedule and
joins the results. But its loop goes over packs, and each pack calls the loss once for each micro-batch in it.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, ClassVar
from unittest import mock
from weakref import WeakSet

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches

from vlkernels import environment
from vlkernels.families import architecture_of
from vlkernels.integrations import regroup
from vlkernels.integrations.regroup import Plan, RowPack, SampleStore, Scores, SharingLog, cut_packs, score
from vlkernels.integrations.regroup.drivers import driver_of
from vlkernels.integrations.verl_engine.rows import model_output, read_samples
from vlkernels.integrations.verl_engine.trainer import Trainer, logger, say_not_shared
from vlkernels.runtime.tower_state import is_frozen

# A micro-batch's loss for backward, and its entry in verl's results; from its model output and its data.
Loss = Callable[[dict[str, Tensor], Any], tuple[Tensor, dict[str, Any]]]

_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk", "enable_routing_replay")
_actors: WeakSet["SharedEngine"] = WeakSet()
_frames = cache(regroup.EncodedFrames)  # one for the actor and its reference


class Pass:
    """One call of `forward_backward_batch`."""

    def __init__(self, data: Any, plan: Plan, micro_batches: list[Any], rows: list[list[int]], learns: bool) -> None:
        self.plan, self.remaining, self._micro_batches, self._rows = plan, iter(plan.packs), micro_batches, rows
        self._temperature = float(tu.get(data, "temperature"))
        self._entropy = bool(tu.get(data, "calculate_entropy"))
        self._keeps_output = not learns or tu.get(data, "return_model_output")
        self._learns, self._scores, self._results = learns, dict[int, Tensor](), dict[int, dict[str, Any]]()

    def score(self, model: Any, pack: RowPack) -> Tensor:
        return score(model, pack, self._temperature, self._entropy)

    def loss(self, pack: RowPack, output: Tensor, loss: Loss) -> Tensor:
        if self._learns:
            return pack.loss(output, lambda index, scores: self._micro_batch_loss(index, scores, loss))
        self._scores.update(zip(pack.rows, pack.part(output).rows, strict=True))
        if pack is self.plan.packs[-1]:  # without gradients, packs need not follow the micro-batches
            for index, rows in enumerate(self._rows):
                self._micro_batch_loss(index, Scores([self._scores[row] for row in rows]), loss)
        return output.new_zeros(())

    def results(self) -> list[dict[str, Any]]:
        return [self._results[index] for index in range(len(self._rows))]

    def _micro_batch_loss(self, index: int, scores: Scores, loss: Loss) -> Tensor:
        data = self._micro_batches[index].exclude("multi_modal_inputs").to(get_device_id())
        tu.assign_non_tensor(data, num_micro_batch=len(self.plan.packs))  # by which Megatron's schedule divides
        output = model_output([self.plan.samples[row] for row in self._rows[index]], scores)
        value, result = loss(output, data)
        result["model_output"] = {name: part.detach() for name, part in output.items()} if self._keeps_output else {}
        self._results[index] = result
        return value


class SharedEngine:
    """Goes before verl's engine in a subclass. What a pack cannot serve runs as it would without us, and says why."""

    kind: ClassVar[str]
    takes_positions: ClassVar[bool]  # whether the stock engine hands the batch's to the model
    module: Any
    model_config: Any
    engine_config: Any

    def __init__(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.trainer, self.shares, self.has_dropout, self.freezes_tower = trainer, True, False, False
        self.current: Pass | None = None
        speaks = dist.get_rank() == 0 and not self.engine_config.forward_only
        say = (logger.info, logger.warning) if speaks else (logger.debug, logger.debug)
        self.log = SharingLog(f"{trainer.name}'s {self.kind} engine", trainer.keep_groups, *say)
        if not self.engine_config.forward_only:
            _actors.add(self)
        try:
            self.architecture = architecture_of(self.model_config.hf_config)
        except (TypeError, ValueError) as error:
            self.stop_sharing(str(error))
        if getattr(self, "_qat_enabled", False):
            self.stop_sharing("qat.enable is set")

    @property
    def model(self) -> nn.Module:
        return self.module

    @property
    def may_rescore(self) -> bool:
        """Whether scoring a pack ahead gives what scoring it for the gradient will."""
        return not self.has_dropout

    def initialize(self) -> None:
        super().initialize()  # type: ignore[misc]
        if self.shares:
            stages = [False] * dist.get_world_size()  # they must all cut the same packs
            dist.all_gather_object(stages, regroup.has_dropout(self.model))
            tower = driver_of(self.model).tower  # asked now, since switching adapters off also freezes them
            self.has_dropout, self.freezes_tower = any(stages), tower is not None and is_frozen(tower)

    def score_ahead(self, current: Pass) -> None:
        raise NotImplementedError

    def stop_sharing(self, reason: str) -> None:
        """On all ranks alike."""
        if self.shares and dist.get_rank() == 0:
            say_not_shared(reason)
        self.shares = False

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        stock = super().forward_backward_batch  # type: ignore[misc]
        if self.shares and (reason := _reason_not_to_share(data)):
            self.stop_sharing(reason)
        if not self.shares:
            return stock(data, loss_function, forward_only)

        def packs(data: Any, **options: Any) -> tuple[list[Any], Any]:
            micro_batches, indices = prepare_micro_batches(data=data, **options)
            self.current = self._planned(data, micro_batches, indices, learns=not forward_only)
            return [TensorDict({}, batch_size=[1]) for _ in self.current.plan.packs], indices

        def results(output_lst: Any, indices: Any, data: Any) -> Any:
            assert self.current
            return postprocess_batch_func(self.current.results(), indices, data)

        module = sys.modules[stock.__module__]
        reuse = _frames().serving(self.model) if any(actor.freezes_tower for actor in _actors) else nullcontext()
        try:
            with reuse, mock.patch.multiple(module, prepare_micro_batches=packs, postprocess_batch_func=results):
                return stock(data, loss_function, forward_only)
        finally:
            self.current = None
            if not forward_only and tu.get(data, "update_lr_scheduler", True):  # the generation's last mini-batch
                _frames().clear()

    def _planned(self, data: Any, micro_batches: list[Any], indices: Any, learns: bool) -> Pass:
        rows = indices or [list(range(*ends)) for ends in pairwise(accumulate(map(len, micro_batches), initial=0))]
        samples = read_samples(data, SampleStore(self.architecture), self.takes_positions)
        most, rescore = environment.pack_samples(), learns and self.may_rescore
        with torch.set_grad_enabled(learns):
            plan = cut_packs(self.model, samples, rows if learns else None, most_samples=most, rescore=rescore)
        if learns:
            self.log.note(plan)
        current = Pass(data, plan, micro_batches, rows, learns)
        if plan.ahead:
            with torch.no_grad():
                self.score_ahead(current)
        return current


def actor_shares() -> bool:
    """For the driver to ask a worker."""
    return any(actor.shares for actor in _actors)


def actor_repeats_itself() -> bool:
    """Whether the update's forward gives what a pass without gradients would."""
    return any(actor.shares and not actor.has_dropout for actor in _actors)


def _reason_not_to_share(data: Any) -> str | None:
    if asked := [name for name in _NEED_LOGITS if tu.get(data, name)]:
        return f"{asked[0]} is set, and needs more of the model than log-probs and entropies"
    if isinstance(temperature := tu.get(data, "temperature"), Tensor | list) or not temperature > 0:
        return "the temperature is not one positive number for the whole batch"
    return None
