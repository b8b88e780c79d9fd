"""When the old policy's log-probs are the update's own, detached, so that their pass can be left out."""

from typing import Any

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


def needs_old_pass(model: nn.Module, updates: int, read_early: bool = False) -> bool:
    """If not, give the loss `logprobs.detach()` as the old log-probs. The loss and its metrics stay the same.

    Args:
        updates: the optimizer steps that one generation is used for, over all its mini-batches and epochs.
        read_early: whether anything reads the old log-probs before the loss does: a KL penalty in the reward, a
            rollout correction or its metrics, a filter. Or whether the trainer adds noise of its own in training.
    """
    return updates != 1 or read_early or has_dropout(model)


def has_dropout(model: nn.Module) -> bool:
    """Or any other noise in training. It also rules out `rescore`. Under a pipeline it speaks of this stage alone."""
    return any(map(_is_noisy, model.modules()))


def _is_noisy(module: Any) -> bool:
    if isinstance(module, _DropoutNd):
        return module.p > 0
    config = vars(module).get("config")
    return any(vars(module).get(name) or getattr(config, name, None) for name in _NOISE)
