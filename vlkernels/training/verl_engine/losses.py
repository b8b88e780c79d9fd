"""Which of verl's losses give a row the same weight in whatever micro-batch it is."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.workers.utils.losses import ppo_loss

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from tensordict import TensorDict
    from verl.workers.config import ActorConfig

# Each is a sum over rows, divided by counts of the whole mini-batch. clip_cov, kl_cov and geo_mean are not.
_POLICY_LOSSES = ("vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "dro", "cispo")
_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean")


def config_sums_rows(actor: "DictConfig | ActorConfig") -> bool:
    """Tell whether `ppo_loss` is a sum over rows under this config of the actor."""
    mode = actor.policy_loss.get("loss_mode", "vanilla")
    # Without a factor, this aggregation divides by the micro-batch's longest response.
    has_fixed_scale = actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is not None
    return (
        mode in _POLICY_LOSSES
        and POLICY_LOSS_REGISTRY[mode].__module__.startswith("verl.")
        and (actor.loss_agg_mode in _AGGREGATIONS or has_fixed_scale)
    )


def sums_rows(loss_function: Callable[..., object]) -> bool:
    """Tell whether a worker's loss is known to be a sum over rows. Trinity's is not, nor is a user's own."""
    loss = inspect.unwrap(loss_function)
    return isinstance(loss, partial) and loss.func is ppo_loss and config_sums_rows(loss.keywords["config"])


def verl_row_weights(loss_function: Callable[..., object], micro_batch: "TensorDict") -> list[float] | None:
    """Weigh each row's own loss by one if the loss is a sum over rows."""
    return [1.0] * len(micro_batch) if sums_rows(loss_function) else None


def rows_without_gradient(loss_function: Callable[..., object], data: "TensorDict") -> list[int]:
    """Return the rows without advantage, if the loss is verl's own and has no KL term or entropy bonus."""
    loss = inspect.unwrap(loss_function)
    if not (isinstance(loss, partial) and loss.func is ppo_loss):
        return []
    if loss.keywords["config"].use_kl_loss or loss.keywords["config"].entropy_coeff:
        return []
    return [row for row, advantages in enumerate(data["advantages"].unbind()) if not advantages.any()]
