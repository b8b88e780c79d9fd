"""The vision tower in chunks, on the host's own blocks and mergers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.functional import embedding
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from vlkernels.distributed.agreement import Report, agree
from vlkernels.host_data import to_device
from vlkernels.integrations.hf.block_checkpoints import BlockRunner
from vlkernels.integrations.hf.inputs import geometry_of
from vlkernels.integrations.hf.outputs import build_output, wants_recordings
from vlkernels.integrations.hf.replacement import Replacement
from vlkernels.integrations.hf.wrappers import compute_device, fsdp_groups, gathers_per_call
from vlkernels.layout.mask import Mask
from vlkernels.ops.module_state import ModuleState
from vlkernels.packing.chunks import Chunk, encode_chunks, pairs_of, patches_in, plan_chunks, spare_chunk
from vlkernels.packing.clips import read_clips
from vlkernels.runtime.recompute import recomputed

# Above this many activation values in a chunk (0.5 GiB in bf16), its blocks are also recomputed one by one.
_CHUNK_ACTIVATIONS = 2**28
_PRECOMPUTED = ("interp_indices", "interp_weights", "position_ids", "cu_seqlens")


class TowerWork:
    """No dataclass: FSDP would copy one, and cast the pixels in it."""

    def __init__(self, chunks: list[Chunk], calls: int) -> None:
        self.chunks, self.calls = chunks, calls


@dataclass(frozen=True)
class _GridTables:
    """What every frame pair of one size has in common, per patch."""

    embedding: Tensor
    cos: Tensor
    sin: Tensor


def is_trained(visual: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in visual.parameters())


@torch.compiler.disable
def tower_forward(call: Replacement, *args: Any, vlk_work: TowerWork | None = None, **kwargs: Any) -> Any:
    """For a pack, the features and then each DeepStack level. The stock call, as in `generate`, is chunked too."""
    visual = call.module
    if vlk_work is not None:
        return tuple(_encode(visual, vlk_work, with_last_hidden=False))

    inputs = call.by_name(args, kwargs)
    if wants_recordings(inputs, visual.config) or any(inputs.get(name) is not None for name in _PRECOMPUTED):
        return call.stock(*args, **kwargs)
    clips = read_clips(inputs["hidden_states"], inputs["grid_thw"], geometry_of(visual.config), "pixels", "grid_thw")
    chunks = plan_chunks(pairs_of(clips), call.settings.vision_chunk)
    work = TowerWork(chunks, max(len(chunks), 1))
    for group in fsdp_groups(visual) if gathers_per_call(visual) else ():
        (work.calls,) = agree(group, Report({}, [work.calls]))
    features, *deepstack, hidden = _encode(visual, work, with_last_hidden=True)
    return build_output(visual, inputs, last_hidden_state=hidden, pooler_output=features, deepstack_features=deepstack)


def _encode(visual: Any, work: TowerWork, with_last_hidden: bool) -> list[Tensor]:
    device = compute_device(visual)
    pixels_trained = any(piece.clip.pixels.requires_grad for chunk in work.chunks for piece in chunk)
    with torch.set_grad_enabled(is_trained(visual) or (torch.is_grad_enabled() and pixels_trained)):
        learned = visual.pos_embed(torch.arange(visual.config.num_position_embeddings, device=device))
        tables_for = cache(partial(_grid_tables, visual, learned))
        state, blocks = ModuleState(visual), [BlockRunner(block) for block in visual.blocks]

        def encode(chunk: Chunk) -> list[Tensor]:
            tables = [tables_for(*piece.clip.grid[1:]) for piece in chunk]
            run = partial(_encode_chunk, visual, blocks, chunk, tables, with_last_hidden)
            return run(learned) if work.calls == 1 else recomputed(run, learned, state=state)

        return encode_chunks(work.chunks, encode, spare_chunk(geometry_of(visual.config), device), work.calls)


def _encode_chunk(
    visual: Any,
    blocks: list[BlockRunner],
    chunk: Chunk,
    tables: list[_GridTables],
    with_last_hidden: bool,
    learned: Tensor,
) -> list[Tensor]:
    """`learned` gives the tower's device and dtype."""

    def per_patch(pick: Callable[[_GridTables], Tensor]) -> Tensor:
        return _joined([pick(table).repeat(piece.pairs, 1) for table, piece in zip(tables, chunk, strict=True)])

    hidden = visual.patch_embed(
        _joined([p.clip.rows(p.first_pair, p.pairs, learned.device, learned.dtype) for p in chunk])
    )
    hidden = hidden + per_patch(lambda table: table.embedding).to(hidden.dtype)
    rotation = per_patch(lambda table: table.cos), per_patch(lambda table: table.sin)
    mask = Mask.bidirectional([piece.clip.pair_patches for piece in chunk for _ in range(piece.pairs)])

    config = visual.config
    activations = patches_in(chunk) * config.depth * (10 * config.hidden_size + 2 * config.intermediate_size)
    deepstack = []
    for index, block in enumerate(blocks):
        hidden = block(mask, hidden, rotation, must_recompute=activations > _CHUNK_ACTIVATIONS)
        if index in visual.deepstack_visual_indexes:
            deepstack.append(visual.deepstack_merger_list[visual.deepstack_visual_indexes.index(index)](hidden))
    return [visual.merger(hidden), *deepstack, *([hidden] if with_last_hidden else [])]


def _grid_tables(visual: Any, learned: Tensor, rows: int, columns: int) -> _GridTables:
    with unset_fake_temporarily(), torch.device("cpu"):
        grid = torch.tensor([[1, rows, columns]])
        corners, weights = get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=visual.spatial_merge_size,
        )
        arrays = [
            table.numpy() for table in (corners, weights, get_vision_position_ids(grid, visual.spatial_merge_size))
        ]
    corners, weights, positions = (to_device(array, learned.device) for array in arrays)
    rotary = visual.rotary_emb if hasattr(visual, "rotary_emb") else visual.rotary_pos_emb
    return _GridTables((embedding(corners, learned) * weights[..., None]).sum(1), *rotary(learned, positions))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
