"""Trinity's loss is a mean within each micro-batch. This finds each row's share of that mean."""

from tensordict import TensorDict
from trinity.algorithm.entropy_loss_fn.entropy_loss_fn import DefaultEntropyLossFn, DummyEntropyLossFn
from trinity.algorithm.kl_fn.kl_fn import KLFn
from trinity.algorithm.policy_loss_fn.ppo_policy_loss import PPOPolicyLossFn
from trinity.trainer.verl.losses import TrinityPolicyLoss

from vlkernels.frameworks.requirements import TRINITY
from vlkernels.frameworks.wrapping import Function

_IS_TESTED = TRINITY.is_tested  # another release may aggregate otherwise under the same names


def row_weights(loss: Function, micro_batch: TensorDict) -> list[float] | None:
    """Return the weights under which the rows' own losses add up to the micro-batch's, as for GRPO and DAPO."""
    tokens = [int(mask.count_nonzero()) for mask in micro_batch["response_mask"].unbind()]
    match aggregation_of(loss):
        case "token-mean":
            total = max(sum(tokens), 1)
            return [count / total for count in tokens]
        case "seq-mean-token-sum" | "seq-mean-token-mean":
            return [1 / len(tokens)] * len(tokens)
        case "seq-mean-token-sum-norm":  # it divides by the width to which the whole batch is padded
            return [1.0] * len(tokens)
    return None


def aggregation_of(loss: TrinityPolicyLoss) -> str | None:
    """Name the one way in which all the terms are aggregated, if no token's term depends on another row."""
    is_known = (
        _IS_TESTED
        and type(loss) is TrinityPolicyLoss
        and type(loss.policy_loss_fn) is PPOPolicyLossFn
        and type(loss.entropy_loss_fn) in (DefaultEntropyLossFn, DummyEntropyLossFn)
        and type(loss.kl_loss_fn).__module__ == KLFn.__module__
        and loss.policy_loss_fn.loss_agg_mode == loss.loss_agg_mode
    )
    return loss.loss_agg_mode if is_known else None
