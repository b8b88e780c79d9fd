"""`patch` and `unpatch`: checking that the model is supported, and replacing its forwards."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.parts import ModelPath, find_lm, path_of, why_generic
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement, settings_of
from vlkernels.backends.transformers.wrappers import check_wrappers
from vlkernels.distributed.all_to_all import check_ulysses_size
from vlkernels.distributed.communicator import Communicator, GroupOrMesh
from vlkernels.frameworks.transformers_releases import check_transformers, turn_off_hub_kernels, untested_warning
from vlkernels.layout.limits import whole_number
from vlkernels.memory.checkpoint_levels import read_budget
from vlkernels.ops.choice import check_backend_name
from vlkernels.packing.architecture import Architecture


def patch(model: nn.Module, cp_group: GroupOrMesh | None, **options: object) -> None:
    check_transformers()
    lm = find_lm(model)
    path = path_of(lm)
    parts, settings = path.parts(lm), settings_of(lm) or PatchSettings()
    changes = _checked_options(parts.architecture, settings, cp_group, options)
    replacements = []
    if settings_of(lm) is None:
        check_wrappers(lm, parts.tower)
        parts.check_structure()
        for warning in filter(None, (untested_warning(), why_generic(lm))):
            settings.warn_once(warning)
        replacements = _replacements(lm, path, settings)

    # Nothing below can fail, so a refused patch has changed nothing.
    vars(settings).update(changes)
    for replacement in replacements:
        replacement.install()
    parts.note_patch(settings, replacements[0] if replacements else None)
    for module in lm.modules():  # a part that PEFT has copied since the first patch has a copy of the settings
        if isinstance(forward := vars(module).get("forward"), Replacement) and forward.settings.active:
            forward.settings = settings
    lm._vlkernels = settings
    reclaim_forward(lm, settings)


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


def reclaim_forward(lm: PreTrainedModel, settings: PatchSettings) -> None:
    """Put our forward back in front of Liger-Kernel's, which does not call the one that it replaced."""
    if str(getattr(vars(lm).get("forward"), "__module__", "")).startswith("liger_kernel."):
        Replacement(lm, path_of(lm).model_forward, settings).install()


def _replacements(lm: PreTrainedModel, path: ModelPath, settings: PatchSettings) -> list[Replacement]:
    """Prepare the replacements, with the language model's first, without installing them."""
    settings.had_hub_kernels = turn_off_hub_kernels(lm)
    try:
        seams = [(lm, path.model_forward), *path.seams(lm)]
    except TypeError:
        _restore_hub_kernels(lm, settings)
        raise
    return [Replacement(module, function, settings) for module, function in seams]


def _restore_hub_kernels(lm: PreTrainedModel, settings: PatchSettings) -> None:
    if settings.had_hub_kernels:
        lm.set_use_kernels(True)


def _checked_options(
    architecture: Architecture, settings: PatchSettings, cp_group: GroupOrMesh | None, options: dict[str, object]
) -> dict[str, object]:
    """Return the settings that the call changes."""
    changes: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "vision_chunk" in changes:
        changes["vision_chunk"] = whole_number(changes["vision_chunk"], "vision_chunk", least=1)
    if "activation_budget" in changes:
        changes["activation_budget"] = read_budget(changes["activation_budget"])
    if cp_group is not None:
        comm = Communicator(cp_group)
        changes["cp"] = comm if comm.size > 1 else None
    merged = PatchSettings(**vars(settings) | changes)
    check_backend_name(merged.backend)
    if merged.all_to_all is not None:
        check_ulysses_size(merged.all_to_all, merged.cp_size, architecture.heads, architecture.kv_heads)
    return changes
