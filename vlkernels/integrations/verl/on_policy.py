"""No old pass on a step that updates the weights once: the update's own scores are the old policy's.

The driver puts that pass off until after the update, and the workers then answer it from memory. So verl's own code
still stores `old_log_probs` and computes every metric that needs them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.workers.utils.padding import response_from_nested

from vlkernels.integrations.verl_engine.engine import actor_repeats_itself

_IS_OLD_PASS, _RECALL, _ROW = "vlkernels_is_old_pass", "vlkernels_recall", "vlkernels_row"
# These read nothing of the old policy. One that a user has registered may.
_ESTIMATORS = (
    *("gae", "grpo", "grpo_vectorized", "grpo_passk", "gdpo", "rloo", "rloo_vectorized", "opo", "gpg", "remax"),
    *("reinforce_plus_plus", "reinforce_plus_plus_baseline"),
)


def install_in_trainer(kind: Any, mini_batch_of: Callable[[Any], int]) -> None:
    old_pass, advantage, update = kind._compute_old_log_prob, kind._compute_advantage, kind._update_actor

    @wraps(old_pass)
    def compute_old_log_prob(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        is_ours = all(getattr(type(trainer), name) is method for name, method in ours.items())
        trainer.vlkernels_owes_old_pass = (
            is_ours
            and len(batch) == mini_batch_of(trainer)
            and _only_the_loss_needs_it(trainer)
            and trainer.actor_rollout_wg.execute_func_rank_zero(actor_repeats_itself)
        )
        return batch if trainer.vlkernels_owes_old_pass else old_pass(trainer, batch, metrics)

    @wraps(advantage)
    def compute_advantage(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        algorithm = trainer.config.algorithm
        if not trainer.vlkernels_owes_old_pass or (correction := algorithm.get("rollout_correction")) is None:
            return advantage(trainer, batch, metrics)
        algorithm.rollout_correction = None  # it only measures, which it can do after the update
        try:
            return advantage(trainer, batch, metrics)
        finally:
            algorithm.rollout_correction = correction

    @wraps(update)
    def update_actor(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        if not trainer.vlkernels_owes_old_pass:
            return update(trainer, batch, metrics)
        batch.extra_info[_IS_OLD_PASS] = True
        batch = update(trainer, batch, metrics)
        batch.extra_info = {_RECALL: True, "disable_auto_offload": True}  # the weights can stay where they are
        batch.fields = ["input_ids"]  # and the pixels too
        batch = old_pass(trainer, batch, metrics)
        trainer.vlkernels_owes_old_pass, batch.extra_info = False, {}
        if trainer.config.actor_rollout_ref.rollout.calculate_log_probs:
            advantage(trainer, batch, metrics)
        return batch

    ours = {method.__name__: method for method in (compute_old_log_prob, compute_advantage, update_actor)}
    for name, value in (ours | {"vlkernels_owes_old_pass": False}).items():
        setattr(kind, name, value)


def _only_the_loss_needs_it(trainer: Any) -> bool:
    config, actor = trainer.config, trainer.config.actor_rollout_ref.actor
    correction = config.algorithm.get("rollout_correction") or {}
    return (
        actor.ppo_epochs == 1
        and not actor.shuffle
        and config.trainer.critic_warmup <= trainer.global_steps
        and config.algorithm.adv_estimator in _ESTIMATORS
        and not config.algorithm.use_kl_in_reward
        and not any(map(correction.get, ("bypass_mode", "rollout_is", "rollout_rs")))
        and not trainer.use_teacher_policy
    )


def install_in_engines(kind: Any) -> None:
    train, infer = kind.train_batch, kind.infer_batch

    @wraps(train)
    def train_batch(engine: Any, data: Any, loss_function: Any) -> Any:
        if tu.get(data, _IS_OLD_PASS):
            loss_function = engine.vlkernels_old_pass = _OldPass(data, loss_function)
        return train(engine, data, loss_function)

    @wraps(infer)
    def infer_batch(engine: Any, data: Any, loss_function: Any = None) -> Any:
        if tu.get(data, _RECALL):
            return vars(engine).pop("vlkernels_old_pass").results(data)
        return infer(engine, data, loss_function)

    kind.train_batch, kind.infer_batch = train_batch, infer_batch


class _OldPass:
    """verl's loss with the scores themselves as the old ones. It keeps them, and their entropies, on the CPU."""

    def __init__(self, data: Any, loss_function: Any) -> None:
        self._loss, self._ids = loss_function, data["input_ids"].values()
        self._loss_has_entropy = tu.get(data, "calculate_entropy")
        self._rows: dict[str, dict[int, Tensor]] = {"log_probs": {}, "entropy": {}}
        data[_ROW] = torch.arange(len(data))
        tu.assign_non_tensor(data, calculate_entropy=True)

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> Any:
        for name, rows in self._rows.items():
            rows.update(zip(data[_ROW].tolist(), model_output[name].detach().cpu().unbind(), strict=True))
        data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])
        output = model_output if self._loss_has_entropy else {"log_probs": model_output["log_probs"]}
        return self._loss(model_output=output, data=data, dp_group=dp_group)

    def results(self, data: Any) -> dict[str, Any]:
        """As `infer_batch` gives them. Only the last pipeline stage has any."""
        if not torch.equal(data["input_ids"].values(), self._ids):
            raise RuntimeError(
                "vlkernels: the old pass asks for other rows than the update had; set VLKERNELS_ENABLE=0"
            )
        output = {
            name: torch.nested.as_nested_tensor([rows[row] for row in range(len(data))], layout=torch.jagged)
            for name, rows in self._rows.items()
            if rows
        }
        return {"model_output": output, "loss": [1.0], "metrics": {}}
