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

from vlkernels.training.verl_engine.engine import sharing_actor

_IS_OLD_PASS, _RECALL = "vlkernels_is_old_pass", "vlkernels_recall"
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
            and (actor := trainer.actor_rollout_wg.execute_func_rank_zero(sharing_actor)) is not None
            and not actor.has_dropout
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
        if not tu.get(data, _IS_OLD_PASS):
            return train(engine, data, loss_function)
        loss_function = _on_own_scores(loss_function, tu.get(data, "calculate_entropy"))
        tu.assign_non_tensor(data, calculate_entropy=True, return_model_output=True)
        results = train(engine, data, loss_function)
        scores = {name: part.cpu() for name, part in results.get("model_output", {}).items()}  # of the last stage
        engine.vlkernels_old_pass = data["input_ids"].values(), scores
        return results

    @wraps(infer)
    def infer_batch(engine: Any, data: Any, loss_function: Any = None) -> Any:
        if not tu.get(data, _RECALL):
            return infer(engine, data, loss_function)
        ids, scores = vars(engine).pop("vlkernels_old_pass")
        if not torch.equal(data["input_ids"].values(), ids):
            raise RuntimeError(
                "vlkernels: the old pass asks for other rows than the update had; set VLKERNELS_ENABLE=0"
            )
        return {"model_output": scores, "loss": [1.0], "metrics": {}}

    kind.train_batch, kind.infer_batch = train_batch, infer_batch


def _on_own_scores(loss_function: Callable[..., Any], has_entropy: bool) -> Callable[..., Any]:
    """Return verl's loss with the scores themselves as the old ones."""

    @wraps(loss_function)
    def loss(model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> Any:
        data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])
        output = model_output if has_entropy else {"log_probs": model_output["log_probs"]}
        return loss_function(model_output=output, data=data, dp_group=dp_group)

    return loss
