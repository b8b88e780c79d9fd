"""The forward of a tuned family's vision tower, which hands the chunks to the family's own code in `models/`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.protocol import Seam
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement
from vlkernels.backends.transformers.tuned.outputs import build_output, wants_recordings
from vlkernels.backends.transformers.wrappers import compute_device, fsdp_groups, gathers_per_call
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.frameworks.transformers_overrides import overridden
from vlkernels.frameworks.transformers_releases import check_transformers
from vlkernels.frameworks.wrapped_modules import peft_copies
from vlkernels.models.towers import tower_code
from vlkernels.packing.architecture import geometry_of
from vlkernels.packing.chunks import pairs_of, plan_chunks
from vlkernels.packing.clips import read_clips
from vlkernels.runtime.settings import Settings
from vlkernels.runtime.tower import TowerWork
from vlkernels.runtime.weight_guard import guard_weights

_PRECOMPUTED = ("interp_indices", "interp_weights", "position_ids", "cu_seqlens", "window_index")  # for the whole batch


def patch_tower(tower: nn.Module, settings: Settings) -> Callable[[TowerWork], Sequence[Tensor]]:
    """Patch a tower by itself, and return the function that `Job.encode` takes."""
    check_transformers()
    shared = PatchSettings(settings.vision_chunk, settings.backend)
    for module, function in tower_seams(tower):
        Replacement(module, function, shared).install()
    return partial(call_tower, tower)


def call_tower(tower: nn.Module, work: TowerWork) -> Sequence[Tensor]:
    return tower(vlk_work=work)


def tower_seams(tower: nn.Module) -> list[Seam]:
    code, copies = tower_code(tower), peft_copies([tower])
    return [*((copy, tower_forward) for copy in copies), *(seam for copy in copies for seam in code.replacements(copy))]


def unsupported_tower(tower: nn.Module) -> str | None:
    """Name what the chunked tower would leave out."""
    modules = [module for module, _ in tower_seams(tower)]
    if any(module.training and vars(module).get("attention_dropout") for module in modules):
        return "attention dropout in the vision tower"
    return (name := overridden(modules)) and f"an overridden {name}"


@torch.compiler.disable
def tower_forward(call: Replacement, *args: object, vlk_work: TowerWork | None = None, **kwargs: object) -> object:
    """Return a pack's features and then each DeepStack level's. The stock call, as in `generate`, is chunked too."""
    tower = call.module
    if reason := unsupported_tower(tower):
        if vlk_work is None:
            return call.stock(*args, **kwargs)
        raise ValueError(f"the chunked vision tower does not support {reason}; turn it off, or run without vlkernels")
    encode = partial(tower_code(tower).encode, tower, device=compute_device(tower))
    if vlk_work is not None:
        return tuple(encode(vlk_work, with_last_hidden=False))

    inputs = call.by_name(args, kwargs)
    if wants_recordings(inputs, tower.config) or any(inputs.get(name) is not None for name in _PRECOMPUTED):
        return call.stock(*args, **kwargs)
    clips = read_clips(inputs["hidden_states"], inputs["grid_thw"], geometry_of(tower.config), "pixels", "grid_thw")
    chunks = plan_chunks(pairs_of(clips), call.settings.vision_chunk)
    groups = fsdp_groups(tower) if gathers_per_call(tower) else None
    (calls,) = check_ranks(groups, RankReport(counts=[max(len(chunks), 1)]))
    features, *deepstack, hidden = encode(TowerWork(chunks, calls), with_last_hidden=True)
    guard_weights(tower.modules(), [features, *deepstack, hidden])
    return build_output(tower, inputs, last_hidden_state=hidden, pooler_output=features, deepstack_features=deepstack)
