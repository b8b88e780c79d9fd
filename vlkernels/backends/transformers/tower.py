"""The vision tower in chunks, on Transformers' own blocks and mergers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from vlkernels.backends.transformers import vision_block
from vlkernels.backends.transformers.block_checkpoints import BlockRunner
from vlkernels.backends.transformers.outputs import build_output, wants_recordings
from vlkernels.backends.transformers.overrides import overridden
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement, peft_copies, unwrapped
from vlkernels.backends.transformers.wrappers import compute_device, fsdp_groups, gathers_per_call
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.frameworks.transformers_releases import check_transformers, position_interpolation, tower_rotation
from vlkernels.layout.mask import Mask
from vlkernels.packing.chunks import Chunk, pairs_of, patches_in, plan_chunks
from vlkernels.packing.clips import geometry_of, read_clips
from vlkernels.runtime.settings import Settings
from vlkernels.runtime.tower import TowerWork, joined, patch_rows, run_tower, tower_grad_mode
from vlkernels.runtime.weight_guard import guard_weights

# Above this many activation values in a chunk (0.5 GiB in bf16), its blocks are also recomputed one by one.
_CHUNK_ACTIVATIONS = 2**28
_PRECOMPUTED = ("interp_indices", "interp_weights", "position_ids", "cu_seqlens")


@dataclass(frozen=True)
class _GridTables:
    """What every frame pair of one size has in common, per patch."""

    embedding: Tensor
    cos: Tensor
    sin: Tensor


def patch_tower(visual: Any, settings: Settings) -> Callable[[TowerWork], Sequence[Tensor]]:
    check_transformers()
    shared = PatchSettings(settings.vision_chunk, settings.backend)
    for module, function in tower_seams(visual):
        Replacement(module, function, shared).install()
    return partial(call_tower, visual)


def call_tower(visual: Any, work: TowerWork) -> Sequence[Tensor]:
    return visual(vlk_work=work)


def tower_seams(visual: Any) -> list[tuple[nn.Module, Callable[..., Any]]]:
    towers = peft_copies([visual])
    blocks = unwrapped([block for copy in towers for block in copy.blocks], "attn")
    return [
        *((copy, tower_forward) for copy in towers),
        *((embed, vision_block.patch_embed_forward) for embed in peft_copies(copy.patch_embed for copy in towers)),
        *((block, vision_block.block_forward) for block in blocks),
        *((attention, vision_block.attention_forward) for attention in peft_copies(block.attn for block in blocks)),
    ]


def unsupported_tower(visual: Any) -> str | None:
    """Name what the chunked tower would leave out."""
    modules = [module for module, _ in tower_seams(visual)]
    if any(module.training and vars(module).get("attention_dropout") for module in modules):
        return "attention dropout in the vision tower"
    return (name := overridden(modules)) and f"an overridden {name}"


@torch.compiler.disable
def tower_forward(call: Replacement, *args: Any, vlk_work: TowerWork | None = None, **kwargs: Any) -> Any:
    """For a pack, the features and then each DeepStack level. The stock call, as in `generate`, is chunked too."""
    visual = call.module
    if reason := unsupported_tower(visual):
        if vlk_work is None:
            return call.stock(*args, **kwargs)
        raise ValueError(f"the chunked vision tower does not support {reason}; turn it off, or run without vlkernels")
    if vlk_work is not None:
        return tuple(_encode(visual, vlk_work, with_last_hidden=False))

    inputs = call.by_name(args, kwargs)
    if wants_recordings(inputs, visual.config) or any(inputs.get(name) is not None for name in _PRECOMPUTED):
        return call.stock(*args, **kwargs)
    clips = read_clips(inputs["hidden_states"], inputs["grid_thw"], geometry_of(visual.config), "pixels", "grid_thw")
    chunks = plan_chunks(pairs_of(clips), call.settings.vision_chunk)
    work = TowerWork(chunks, max(len(chunks), 1))
    for group in fsdp_groups(visual) if gathers_per_call(visual) else ():
        (work.calls,) = check_ranks(group, RankReport({}, [work.calls]))
    features, *deepstack, hidden = _encode(visual, work, with_last_hidden=True)
    guard_weights(visual.modules(), [features, *deepstack, hidden])
    return build_output(visual, inputs, last_hidden_state=hidden, pooler_output=features, deepstack_features=deepstack)


def _encode(visual: Any, work: TowerWork, with_last_hidden: bool) -> list[Tensor]:
    geometry = geometry_of(visual.config)
    sizes = [piece.clip.grid[1:] for chunk in work.chunks for piece in chunk]
    sizes += [(geometry.merge, geometry.merge)] * (work.calls > len(work.chunks))  # the spare chunk's
    with tower_grad_mode(visual, work):
        learned = visual.pos_embed(torch.arange(visual.config.num_position_embeddings, device=compute_device(visual)))
        tables = {size: _grid_tables(visual, learned, *size) for size in dict.fromkeys(sizes)}
        blocks = [BlockRunner(block) for block in visual.blocks]
        return run_tower(
            visual, work, geometry, partial(_encode_chunk, visual, blocks, tables, with_last_hidden), learned
        )


def _encode_chunk(
    visual: Any,
    blocks: list[BlockRunner],
    tables: dict[tuple[int, int], _GridTables],
    with_last_hidden: bool,
    chunk: Chunk,
    learned: Tensor,
) -> list[Tensor]:
    def per_patch(pick: Callable[[_GridTables], Tensor]) -> Tensor:
        return joined([pick(tables[piece.clip.grid[1:]]).repeat(piece.pairs, 1) for piece in chunk])

    hidden = visual.patch_embed(patch_rows(chunk, learned))
    hidden = hidden + per_patch(lambda table: table.embedding).to(hidden.dtype)
    rotation = per_patch(lambda table: table.cos), per_patch(lambda table: table.sin)
    mask = Mask.bidirectional([piece.clip.pair_patches for piece in chunk for _ in range(piece.pairs)])

    config = visual.config
    activations = patches_in(chunk) * config.depth * (10 * config.hidden_size + 2 * config.intermediate_size)
    deepstack, levels = [], getattr(visual, "deepstack_visual_indexes", ())
    for index, block in enumerate(blocks):
        hidden = block(mask, hidden, rotation, must_recompute=activations > _CHUNK_ACTIVATIONS)
        if index in levels:
            deepstack.append(visual.deepstack_merger_list[levels.index(index)](hidden))
    return [visual.merger(hidden), *deepstack, *([hidden] if with_last_hidden else [])]


def _grid_tables(visual: Any, learned: Tensor, rows: int, columns: int) -> _GridTables:
    corners, weights = position_interpolation(visual, rows, columns, learned.device)
    mixed = (embedding(corners, learned) * weights[..., None]).sum(1)
    return _GridTables(mixed, *tower_rotation(visual, rows, columns, learned))
