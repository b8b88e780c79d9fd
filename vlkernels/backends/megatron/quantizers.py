"""Packs on a model with ModelOpt's fake quantisation. A quantiser is part of its layer, so a pack runs it as it is."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from modelopt.torch.quantization.nn import TensorQuantizer

_PLUGIN = "modelopt.torch.quantization.plugins.megatron"  # imported with ModelOpt, so before any model is quantised


def allow_quantizers(attention: type) -> None:
    """Let ModelOpt give this core attention the quantisers of queries, keys and values that it gives the stock one."""
    if hasattr(sys.modules.get(_PLUGIN), "_QuantTEDotProductAttention"):
        _register(attention)


@cache
def _register(attention: type) -> None:
    plugin = sys.modules[_PLUGIN]

    @plugin.QuantModuleRegistry.register({attention: "vlkernels_CoreAttention"})
    class QuantizedAttention(plugin._QuantTEDotProductAttention):  # type: ignore[name-defined]
        """Declares an extra state, in which ModelOpt saves the quantisers' settings."""

        _load_from_state_dict = nn.Module._load_from_state_dict

        def get_extra_state(self) -> None:
            return None

        def set_extra_state(self, state: object) -> None:
            pass


def check_quantizers(model: nn.Module) -> None:
    """Refuse a quantiser of activations under which a token's value depends on the other tokens of its batch."""
    kind: Any = getattr(sys.modules.get(_PLUGIN), "TensorQuantizer", None)
    for name, module in model.named_modules() if kind else ():
        is_active = isinstance(module, kind) and module.is_enabled and "weight_quantizer" not in name
        if is_active and _depends_on_batch(module, is_flat=".experts." in name):
            raise ValueError(
                f"a pack cannot run, because {name} takes its scale or bias from all the tokens of a batch, and a "
                "pack has other tokens; calibrate it, or give it a scale for each token or block of features"
            )


def _depends_on_batch(quantizer: "TensorQuantizer", is_flat: bool) -> bool:
    """Its input is [tokens, features] if `is_flat`, and else [tokens, sequences or heads, ..., features]."""
    blocks = quantizer.block_sizes or {}
    block_axes = {axis for axis in blocks if isinstance(axis, int)}
    if quantizer.bias_type == "dynamic" or block_axes - {-1}:
        return True
    if quantizer.is_mx_format or quantizer._use_constant_amax or quantizer.amax is not None:
        return False
    if block_axes:  # in a format with two levels, such as NVFP4, the upper scale is the whole input's
        return blocks.get("type") == "dynamic" and blocks[-1] is not None
    kept_axes = quantizer.axis if isinstance(quantizer.axis, tuple) else (quantizer.axis,)
    return not {0, 0 if is_flat else 1} <= set(kept_axes)
