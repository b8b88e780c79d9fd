"""The modules of a tuned family whose forwards `patch` replaces."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.protocol import Seam
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.backends.transformers.tuned.attention import attention_forward
from vlkernels.backends.transformers.tuned.decoder import decoder_forward, layer_forward
from vlkernels.backends.transformers.tuned.forward import base_model_forward
from vlkernels.backends.transformers.tuned.layers import is_recurrent, mixer_of
from vlkernels.backends.transformers.tuned.linear_attention import linear_attention_forward
from vlkernels.backends.transformers.tuned.parts import TunedParts
from vlkernels.backends.transformers.tuned.routers import router_forward
from vlkernels.backends.transformers.tuned.tower import tower_seams
from vlkernels.frameworks.transformers_overrides import is_equivalent, overridden
from vlkernels.frameworks.wrapped_modules import is_a, peft_copies, unwrapped
from vlkernels.ops.module_code import bare, package_of, wrapper_chain


def seams(lm: PreTrainedModel) -> Iterator[Seam]:
    """Yield the replacements inside the language model, or raise a TypeError if one would bypass the user's code."""
    parts = TunedParts.of(lm)
    _check_forward_is_stock(lm)
    for module, function in _bypassing_seams(parts):
        _check_forward_is_stock(module)
        yield module, function
    for module in parts.decoder.modules():
        if is_a(module, parts.family.routers):
            yield module, router_forward  # it calls the stock forward


def modification(lm: PreTrainedModel) -> str | None:
    """Name code of the user's in an unpatched model that the tuned path would bypass."""
    try:
        modules = [lm, *(module for module, _ in _bypassing_seams(TunedParts.of(lm)))]
    except (AttributeError, TypeError):
        return "a module of another kind"
    if name := overridden(modules):
        return name
    if getattr(lm, "use_kernels", False):  # the Hub's kernels are on the instances, until `patch` turns them off
        return None
    return next((f"{type(module).__name__}.forward" for module in modules if not _has_stock_forward(module)), None)


def _bypassing_seams(parts: TunedParts) -> Iterator[Seam]:
    yield parts.base, base_model_forward
    for decoder in peft_copies([parts.decoder]):
        if decoder is not parts.base:
            yield decoder, decoder_forward
        for layer in unwrapped(decoder.layers, "input_layernorm"):
            yield layer, layer_forward
            for mixer in peft_copies([mixer_of(layer)]):
                yield mixer, linear_attention_forward if is_recurrent(layer) else attention_forward
    if parts.tower is not None:
        yield from tower_seams(parts.tower)


def _check_forward_is_stock(module: nn.Module) -> None:
    """The packed path does not call the forward that it replaces, so anything added to that one would be lost."""
    if name := overridden([module]):
        raise TypeError(
            f"{name} has been overridden, and vlkernels would bypass that; restore it and make the change in a "
            "forward hook, or run without vlkernels"
        )
    if not _has_stock_forward(module):
        raise TypeError(
            f"{type(module).__name__}.forward has been overridden or wrapped, and vlkernels would bypass that; "
            "call vlkernels.patch first and wrap afterwards (before accelerator.prepare, for example)"
        )


def _has_stock_forward(module: nn.Module) -> bool:
    own = vars(module).get("forward")
    if hasattr(module, "_hf_hook"):  # Accelerate's, which only moves the inputs to the one device and calls this
        own = vars(module).get("_old_forward")
    is_ligers = is_equivalent(bare(own)) and "liger_kernel" in map(package_of, wrapper_chain(bare(own)))
    return own in (None, type(module).forward.__get__(module)) or isinstance(own, Replacement) or is_ligers
