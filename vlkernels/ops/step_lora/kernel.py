"""Both of LoRA's products in one kernel. Each program repeats the first, whose few weights stay in L2."""

import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import launch, runtime_range

_TOKENS = 16
_TILE_BYTES = 32_768  # of B; each round of the loop takes half as much of A


@triton.jit(do_not_specialize=["tokens"])
def step_lora_kernel(
    out: tl.tensor,
    x: tl.tensor,
    downs: tl.tensor,
    ups: tl.tensor,
    tokens: tl.int64,
    END_0: tl.constexpr,
    END_1: tl.constexpr,
    END_2: tl.constexpr,
    END_3: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDEST: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """END_i is the sum of the widths up to projection i."""
    which = tl.program_id(1)
    start = tl.where(which == 0, 0, tl.where(which == 1, END_0, tl.where(which == 2, END_1, END_2)))
    width = tl.where(which == 0, END_0, tl.where(which == 1, END_1, tl.where(which == 2, END_2, END_3))) - start
    if tl.program_id(0) * BLOCK_N < width:
        token = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        rank = tl.arange(0, BLOCK_R)
        low = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for first in runtime_range(0, INPUTS, BLOCK_K):
            inner = first + tl.arange(0, BLOCK_K)[None, :]
            values = tl.load(x + token * INPUTS + inner, mask=(token < tokens) & (inner < INPUTS), other=0.0)
            pointers = downs + (which * RANK + rank[:, None]) * INPUTS + inner
            down = tl.load(pointers, mask=(rank[:, None] < RANK) & (inner < INPUTS), other=0.0)
            low = tl.dot(values, tl.trans(down), low, input_precision="ieee")

        column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
        pointers = ups + (which * WIDEST + column[:, None]) * RANK + rank[None, :]
        up = tl.load(pointers, mask=(column[:, None] < WIDEST) & (rank[None, :] < RANK), other=0.0)
        update = tl.dot(low.to(up.dtype), tl.trans(up), input_precision="ieee")  # [BLOCK_M, BLOCK_N]
        pointers = out + start * tokens + token * width + column[None, :]
        tl.store(pointers, update.to(out.dtype.element_ty), mask=(token < tokens) & (column[None, :] < width))


def updates(x: Tensor, downs: Tensor, ups: Tensor, widths: list[int]) -> Tensor:
    """As `naive.updates`, for up to four projections. All tensors are contiguous."""
    (tokens, inputs), (projections, widest, rank) = x.shape, ups.shape
    out = x.new_empty(tokens * sum(widths))
    block_r = max(16, triton.next_power_of_2(rank))
    block = _TILE_BYTES // max(32, block_r) // x.element_size() ** 2 * 2  # fp32 products are unrolled
    launch(
        step_lora_kernel,
        (triton.cdiv(widest, block), projections, triton.cdiv(tokens, _TOKENS)),
        *(out, x, downs, ups, tokens, *(sum(widths[: index + 1]) for index in range(4)), inputs, widest, rank),
        BLOCK_M=_TOKENS,
        BLOCK_R=block_r,
        BLOCK_K=block // 2,
        BLOCK_N=block,
        num_stages=3,
    )
    return out
