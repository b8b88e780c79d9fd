"""Whether a model draws random numbers in training, so that two passes over the same tokens differ."""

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


def has_dropout(model: nn.Module) -> bool:
    """Tell whether this pipeline stage has dropout or other noise in training, which also rules out `rescore`."""
    return any(map(_is_noisy, model.modules()))


def applies_dropout(model: nn.Module) -> bool:
    """Tell whether a call would apply it now."""
    return any(module.training and _is_noisy(module) for module in model.modules())


def _is_noisy(module: nn.Module) -> bool:
    if isinstance(module, _DropoutNd):
        return module.p > 0
    config = vars(module).get("config")
    return any(vars(module).get(name) or getattr(config, name, None) for name in _NOISE)
