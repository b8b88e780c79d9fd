"""Putting `CoreAttention` into a layer spec."""

from argparse import Namespace
from copy import copy
from typing import TYPE_CHECKING, Any

from vlkernels.backends.megatron.attention import CoreAttention
from vlkernels.frameworks.requirements import MEGATRON

if TYPE_CHECKING:
    from megatron.core.transformer import ModuleSpec, TransformerConfig


_PATH = ("submodules", "self_attention", "submodules", "core_attention")


def with_core_attention(spec: "ModuleSpec") -> Any:
    """Return a copy of a layer's or a block's spec whose self-attention uses `CoreAttention`. Nothing else differs.

    A block's gated delta nets stay as they are.
    """
    if getattr(spec, "layer_specs", None) is not None:
        layers = [layer if _is_delta_net(layer) else with_core_attention(layer) for layer in spec.layer_specs]
        return _with(spec, ("layer_specs",), layers)
    if getattr(getattr(spec, "submodules", None), "layer_specs", None) is not None:
        return _with(spec, ("submodules",), with_core_attention(spec.submodules))
    part = spec
    for name in _PATH:
        if not hasattr(part, name):
            raise TypeError(
                f"expected a transformer layer's or block's spec, with {'.'.join(_PATH)}; "
                f"got a {type(spec).__name__} without {name}"
            )
        part = getattr(part, name)
    return _with(spec, _PATH, CoreAttention)


def slime_spec(args: Namespace, config: "TransformerConfig", vp_stage: int | None = None) -> Any:
    """Build the stock GPT block with `CoreAttention`, for `--spec vlkernels.integrations.megatron slime_spec`."""
    if getattr(args, "allgather_cp", False):
        raise ValueError("CoreAttention takes Megatron's zigzag, and --allgather-cp gives each rank one block; drop it")
    (block_spec,) = MEGATRON.require("megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec")
    use_engine = args.transformer_impl == "transformer_engine"
    spec = block_spec(config, use_transformer_engine=use_engine, normalization=config.normalization, vp_stage=vp_stage)
    return with_core_attention(spec)


def _is_delta_net(layer: "ModuleSpec") -> bool:
    mixer = getattr(getattr(layer, "submodules", None), "self_attention", None)
    return hasattr(getattr(mixer, "submodules", None), "out_norm")


def _with(holder: object, path: tuple[str, ...], value: object) -> Any:
    """Return a shallow copy in which the attribute at the end of `path` is `value`."""
    changed = copy(holder)
    setattr(changed, path[0], _with(getattr(holder, path[0]), path[1:], value) if path[1:] else value)
    return changed
