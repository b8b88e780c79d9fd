"""When the old policy's log-probs are the update's own, detached, so that their pass can be left out."""

from torch import nn

from vlkernels.runtime.dropout import has_dropout


def needs_old_pass(model: nn.Module | None, updates: int, read_early: bool = False, *, noisy: bool = False) -> bool:
    """Tell whether the old policy needs a pass of its own. If not, give the loss `logprobs.detach()` in its place.

    The loss and its metrics then stay the same.

    Args:
        model: the policy, or None in a process that does not hold it.
        updates: the optimizer steps that one generation is used for, over all its mini-batches and epochs.
        read_early: whether anything reads the old log-probs before the loss does: a KL penalty in the reward, a
            rollout correction or its metrics, a filter.
        noisy: whether training has dropout or other noise that `model` does not show.
    """
    return updates != 1 or read_early or noisy or (model is not None and has_dropout(model))
