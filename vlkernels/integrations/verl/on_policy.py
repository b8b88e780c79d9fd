"""Skipping the old policy's pass on a step that updates the weights once, when it equals the update's own log-probs.

The driver defers that pass until after the update, and the workers then answer it from memory. So verl's own code
still stores `old_log_probs` and computes every metric that needs them.
"""

from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.workers.utils.padding import response_from_nested

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.training.on_policy import needs_old_pass
from vlkernels.training.verl_engine.engine import sharing_actor

if TYPE_CHECKING:
    from transfer_queue import KVBatchMeta
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer
    from verl.workers.engine import BaseEngine

_IS_OLD_PASS, _RECALL = "vlkernels_is_old_pass", "vlkernels_recall"
# These read nothing of the old policy. One that a user has registered may.
_ESTIMATORS = (
    *("gae", "grpo", "grpo_vectorized", "grpo_passk", "gdpo", "rloo", "rloo_vectorized", "opo", "gpg", "remax"),
    *("reinforce_plus_plus", "reinforce_plus_plus_baseline"),
)


def install_in_trainer(trainer_class: "type[PPOTrainer]") -> None:
    stock_old_pass, stock_advantage = trainer_class._compute_old_log_prob, trainer_class._compute_advantage
    trainer_class.vlkernels_defers_old_pass = False

    @around(trainer_class, "_compute_old_log_prob")
    def old_pass(stock: Function, trainer: "PPOTrainer", batch: "KVBatchMeta", metrics: object) -> "KVBatchMeta":
        is_overridden = any(getattr(type(trainer), ours.__name__) is not ours for ours in (old_pass, advantage, update))
        trainer.vlkernels_defers_old_pass = not is_overridden and _is_on_policy(trainer, len(batch))
        return batch if trainer.vlkernels_defers_old_pass else stock(trainer, batch, metrics)

    @around(trainer_class, "_compute_advantage")
    def advantage(stock: Function, trainer: "PPOTrainer", batch: "KVBatchMeta", metrics: object) -> "KVBatchMeta":
        algorithm = trainer.config.algorithm
        if not trainer.vlkernels_defers_old_pass or (correction := algorithm.get("rollout_correction")) is None:
            return stock(trainer, batch, metrics)
        algorithm.rollout_correction = None  # it only measures, which it can do after the update
        try:
            return stock(trainer, batch, metrics)
        finally:
            algorithm.rollout_correction = correction

    @around(trainer_class, "_update_actor")
    def update(stock: Function, trainer: "PPOTrainer", batch: "KVBatchMeta", metrics: object) -> "KVBatchMeta":
        if not trainer.vlkernels_defers_old_pass:
            return stock(trainer, batch, metrics)
        batch.extra_info[_IS_OLD_PASS] = True
        batch = stock(trainer, batch, metrics)
        batch.extra_info = {_RECALL: True, "disable_auto_offload": True}  # the weights can stay where they are
        batch.fields = ["input_ids"]  # and the pixels too
        batch = stock_old_pass(trainer, batch, metrics)
        trainer.vlkernels_defers_old_pass, batch.extra_info = False, {}
        if trainer.config.actor_rollout_ref.rollout.calculate_log_probs:
            stock_advantage(trainer, batch, metrics)
        return batch


def _is_on_policy(trainer: "PPOTrainer", rows: int) -> bool:
    config, options = trainer.config, trainer.config.actor_rollout_ref.actor
    mini_batches, leftover = divmod(rows, options.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n)
    actor = trainer.actor_rollout_wg.execute_func_rank_zero(sharing_actor)
    if actor is None or leftover or options.shuffle or trainer.global_steps < config.trainer.critic_warmup:
        return False
    correction = config.algorithm.get("rollout_correction") or {}
    read_early = (
        config.algorithm.adv_estimator not in _ESTIMATORS
        or config.algorithm.use_kl_in_reward
        or any(map(correction.get, ("bypass_mode", "rollout_is", "rollout_rs")))
        or trainer.use_teacher_policy
    )
    return not needs_old_pass(None, mini_batches * options.ppo_epochs, read_early, noisy=actor.has_dropout)


def install_in_engines(engine_class: "type[BaseEngine]") -> None:
    @around(engine_class, "train_batch")
    def train(stock: Function, engine: "BaseEngine", data: TensorDict, loss_function: Function) -> Any:
        if not tu.get(data, _IS_OLD_PASS):
            return stock(engine, data, loss_function)
        loss_function = _on_own_logprobs(loss_function, tu.get(data, "calculate_entropy"))
        tu.assign_non_tensor(data, calculate_entropy=True, return_model_output=True)
        results = stock(engine, data, loss_function)
        output = {name: part.cpu() for name, part in results.get("model_output", {}).items()}  # of the last stage
        engine.vlkernels_old_pass = data["input_ids"].values(), output
        return results

    @around(engine_class, "infer_batch")
    def infer(stock: Function, engine: "BaseEngine", data: TensorDict, loss_function: Function | None = None) -> Any:
        if not tu.get(data, _RECALL):
            return stock(engine, data, loss_function)
        ids, output = vars(engine).pop("vlkernels_old_pass")
        if not torch.equal(data["input_ids"].values(), ids):
            raise RuntimeError(
                "vlkernels: the old pass asks for other rows than the update had; set VLKERNELS_ENABLE=0"
            )
        return {"model_output": output, "loss": [1.0], "metrics": {}}


def _on_own_logprobs(loss_function: Function, has_entropy: bool) -> Function:
    """Return verl's loss, with the log-probs themselves as the old policy's."""

    @wraps(loss_function)
    def loss(model_output: dict[str, Tensor], data: TensorDict, dp_group: object = None) -> Any:
        data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])
        output = model_output if has_entropy else {"log_probs": model_output["log_probs"]}
        return loss_function(model_output=output, data=data, dp_group=dp_group)

    return loss
