"""`patch` and `unpatch`: checking that the model can be served, and replacing its forwards."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from vlkernels.backends.transformers import decoder
from vlkernels.backends.transformers.attention import attention_forward
from vlkernels.backends.transformers.forward import base_model_forward, causal_lm_forward
from vlkernels.backends.transformers.generic import forward as generic
from vlkernels.backends.transformers.generic.parts import GenericParts, GenericState
from vlkernels.backends.transformers.linear_attention import linear_attention_forward
from vlkernels.backends.transformers.overrides import is_equivalent, overridden
from vlkernels.backends.transformers.parts import ModelParts, Parts, find_lm, parts_of
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement, peft_copies, settings_of, unwrapped
from vlkernels.backends.transformers.routers import replace_routers
from vlkernels.backends.transformers.tower import tower_seams
from vlkernels.backends.transformers.wrappers import check_wrappers
from vlkernels.distributed.all_to_all import check_ulysses_size
from vlkernels.distributed.communicator import Communicator
from vlkernels.frameworks.transformers_releases import check_transformers, turn_off_hub_kernels, untested_warning
from vlkernels.layout.limits import whole_number
from vlkernels.memory.policy import read_budget
from vlkernels.ops.choice import check_backend_name
from vlkernels.ops.module_code import bare, package_of, wrapper_chain
from vlkernels.packing.architecture import Architecture


def patch(model: nn.Module, cp_group: Any, **options: Any) -> None:
    check_transformers()
    lm = find_lm(model)
    parts = parts_of(lm)
    settings = settings_of(lm) or PatchSettings()
    changes = _checked_options(parts.architecture, settings, cp_group, options)
    replacements = []
    if settings_of(lm) is None:
        _check_model(lm, parts)
        if warning := untested_warning():
            settings.warn_once(warning)
        settings.had_hub_kernels = turn_off_hub_kernels(lm)
        try:
            seams = _seams(lm, parts) if isinstance(parts, ModelParts) else generic.seams(parts)
            replacements = [Replacement(module, function, settings) for module, function in seams]
        except TypeError:
            _restore_hub_kernels(lm, settings)
            raise

    # Nothing below can fail, so a refused patch has changed nothing.
    vars(settings).update(changes)
    for replacement in replacements:
        replacement.install()
    if isinstance(parts, GenericParts):
        # Patching again has the model checked again, as after a change to its config.
        settings.generic = GenericState(replacements[0] if replacements else parts.state.forward, parts.state.tower)
    elif not settings.has_routers:
        replace_routers(parts, settings)
    for module in lm.modules():  # a part that PEFT has copied since the first patch has a copy of the settings
        if isinstance(forward := vars(module).get("forward"), Replacement) and forward.settings.active:
            forward.settings = settings
    reclaim_forward(lm, settings)
    lm._vlkernels = settings


def unpatch(model: nn.Module) -> None:
    lm = find_lm(model)
    if (settings := settings_of(lm)) is None:
        return
    settings.active = False  # a forward that was wrapped since cannot be taken out, but now passes calls through
    for module in lm.modules():
        if isinstance(forward := vars(module).get("forward"), Replacement):
            forward.remove()
    del lm._vlkernels
    _restore_hub_kernels(lm, settings)


def _restore_hub_kernels(lm: Any, settings: PatchSettings) -> None:
    if settings.had_hub_kernels:
        lm.set_use_kernels(True)


def _checked_options(
    architecture: Architecture, settings: PatchSettings, cp_group: Any, options: dict[str, Any]
) -> dict[str, Any]:
    changes = {name: value for name, value in options.items() if value is not None}
    if "vision_chunk" in changes:
        changes["vision_chunk"] = whole_number(changes["vision_chunk"], "vision_chunk", least=1)
    if "activation_budget" in changes:
        changes["activation_budget"] = read_budget(changes["activation_budget"])
    check_backend_name(changes.get("backend", "auto"))
    if cp_group is not None:
        comm = Communicator(cp_group)
        changes["cp"] = comm if comm.size > 1 else None
    merged = vars(settings) | changes
    if merged["all_to_all"] is not None:
        ranks = merged["cp"].size if merged["cp"] else 1
        check_ulysses_size(merged["all_to_all"], ranks, architecture.heads, architecture.kv_heads)
    return changes


def _check_model(lm: Any, parts: Parts) -> None:
    check_wrappers(lm, parts.tower)
    if isinstance(parts, GenericParts):
        parts.check_structure()
        return
    rope = parts.config.rope_parameters["rope_type"]
    if "dynamic" in rope or rope == "longrope":
        raise ValueError(
            f"rope_type {rope!r} changes with the length of the padded batch, so a pack cannot match it; "
            "use 'default' or 'yarn'"
        )


def _seams(lm: Any, parts: ModelParts) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    decoders = peft_copies([parts.decoder])
    layers = unwrapped([layer for copy in decoders for layer in copy.layers], "input_layernorm")
    mixers = [
        (peft_copies([layer._modules[name]]), function)
        for layer in layers
        for name, function in (("self_attn", attention_forward), ("linear_attn", linear_attention_forward))
        if name in layer._modules
    ]
    for module, function in [
        (lm, causal_lm_forward),
        (parts.base, base_model_forward),
        *((copy, decoder.decoder_forward) for copy in decoders if copy is not parts.base),
        *((layer, decoder.layer_forward) for layer in layers),
        *((copy, function) for copies, function in mixers for copy in copies),
        *(tower_seams(parts.tower) if parts.tower is not None else ()),
    ]:
        _check_forward_is_stock(module)
        yield module, function


def reclaim_forward(lm: Any, settings: PatchSettings) -> None:
    """Liger-Kernel, if applied after the patch, replaces the model's forward without calling the earlier one."""
    if str(getattr(vars(lm).get("forward"), "__module__", "")).startswith("liger_kernel."):
        Replacement(lm, generic.model_forward if settings.generic else causal_lm_forward, settings).install()


def _check_forward_is_stock(module: nn.Module) -> None:
    """The packed path does not call the forward that it replaces, so anything added to that one would be lost."""
    if name := overridden([module]):
        raise TypeError(
            f"{name} has been overridden, and vlkernels would bypass that; restore it and make the change in a "
            "forward hook, or run without vlkernels"
        )
    own = vars(module).get("forward")
    if hasattr(module, "_hf_hook"):  # it only moves inputs to the one device, and calls this
        own = vars(module).get("_old_forward")
    is_ligers = is_equivalent(bare(own)) and "liger_kernel" in map(package_of, wrapper_chain(bare(own)))
    if not (own in (None, type(module).forward.__get__(module)) or isinstance(own, Replacement) or is_ligers):
        raise TypeError(
            f"{type(module).__name__}.forward has been overridden or wrapped, and vlkernels would bypass that; "
            "call vlkernels.patch first and wrap afterwards (before accelerator.prepare, for example)"
        )
