"""When the old policy's log-probs are the update's own, detached, so that their pass can be left out."""

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

# Of a module, or of a Transformers or Megatron config. Any of these makes a training pass differ from an evaluation.
_NOISE = (
    "attention_dropout",
    "hidden_dropout",
    "neftune_noise_alpha",
    "jitter_noise",
    "moe_input_jitter_eps",
    "moe_router_force_load_balancing",
    "fp8",  # its scales depend on the passes before
    "fp4",
)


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


def has_dropout(model: nn.Module) -> bool:
    """Tell whether this pipeline stage has dropout or other noise in training, which also rules out `rescore`."""
    return any(map(_is_noisy, model.modules()))


def _is_noisy(module: nn.Module) -> bool:
    if isinstance(module, _DropoutNd):
        return module.p > 0
    config = vars(module).get("config")
    return any(vars(module).get(name) or getattr(config, name, None) for name in _NOISE)
