"""Attention FLOPs issued, and bytes moved by a tower block and by decoding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vlkernels as vlk
from instruments.meter import StockOnMeta, meta_as_gpu
from instruments.reference_workload import GRID, GROUP, config_8b, random_model
from vlkernels.generation.kv_cache import PAGE_SIZE
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention.kernels.forward import MASKED_BLOCK_N
from vlkernels.ops.attention.kernels.split_tile import split_head
from vlkernels.ops.attention.kernels.tiles import tiles_for
from vlkernels.ops.attention.schedule import query_schedule
from vlkernels.ops.decode.plan import DecodePlanner, group_table


def attention_flops_issued(mask: vlk.Mask, dim: int) -> int:
    """By the H100's forward kernel in 16 bits, for one head. A test holds this to what the interpreter counts."""
    tile = tiles_for(90, dim, 2).forward
    schedule = query_schedule(spans_of(mask), len(mask), tile.queries)
    masked_keys, keys = min(tile.keys, MASKED_BLOCK_N.value), 0
    for q_start, q_stop, first, last in schedule.tiles:
        k_start, k_stop, lead = schedule.ranges[first:last].T
        whole = (np.minimum(k_stop, q_start + lead + 1) - k_start) // tile.keys * tile.keys
        rest = np.minimum(k_stop, q_stop + lead) - k_start - whole
        keys += int((whole + np.ceil(rest / masked_keys) * masked_keys).sum())
    return 4 * tile.queries * keys * sum(split_head(dim))


class _Traffic(TorchDispatchMode):
    """Each op reads its inputs and writes its outputs once. Views, matrix products and attention are left out."""

    moved = 0
    counting = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        free = function.is_view or any(word in function._opname for word in ("_unsafe_view", "mm", "attention"))
        if self.counting and not free:
            self.moved += sum(x.nbytes for x in tree_leaves((args, result)) if isinstance(x, Tensor))
        return result


def block_bytes(patched: bool) -> int:
    """One block's forward over four frame pairs, at the 8B's widths, in bf16."""
    model, traffic = random_model(config_8b(layers=1, tower_depth=1), "meta"), _Traffic()
    visual = (vlk.patch(model) if patched else model).model.visual
    visual.blocks[0].register_forward_pre_hook(lambda *_: setattr(traffic, "counting", True))
    visual.blocks[0].register_forward_hook(lambda *_: setattr(traffic, "counting", False))
    with torch.no_grad(), traffic, meta_as_gpu() if patched else StockOnMeta():
        visual(torch.empty(4 * GRID[0] * GRID[1], 1536, device="meta"), torch.tensor([[4, *GRID]]))
    return traffic.moved


def decode_bytes(new_tokens: int, prompt: int = 42_610, samples: int = GROUP) -> tuple[int, int, int]:
    """One layer of the 8B in bf16: the KV that the kernel loads, that separate requests load, and its parts' bytes.

    A test holds the first to what the interpreter counts. The parts are written once and read once.
    """
    cpu = torch.device("cpu")
    table, length = group_table(prompt, samples, new_tokens, PAGE_SIZE, cpu), prompt + new_tokens
    plan = DecodePlanner.of(32, 8, PAGE_SIZE, cpu).plan(table, table.new_full((samples,), length), "torch")
    keys, key_bytes = int((plan.tasks[:, 1] - plan.tasks[:, 0]).sum()), 2 * 8 * 128 * 2
    return keys * key_bytes, samples * length * key_bytes, 2 * int(plan.parts[:, 1].sum()) * 32 * (128 + 1) * 4
