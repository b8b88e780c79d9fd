"""Extending a softmax by a library kernel's result over more keys. Our own kernel does this as it goes."""

import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import launch

_ROWS = 32


@triton.jit(do_not_specialize=["tokens"])
def merge_kernel(
    part: tl.tensor,
    out: tl.tensor,
    lead_ptr: tl.tensor,
    tokens: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`lead_ptr` holds, as [heads, tokens], the new keys' log-sum-exp less the old keys'."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    lead = tl.load(lead_ptr + row % HEADS * tokens + row // HEADS, mask=row < tokens * HEADS, other=0.0)
    inside = (row < tokens * HEADS) & (column < DIM)
    old = tl.load(out + row * DIM + column, mask=inside, other=0.0)
    new = tl.load(part + row * DIM + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * DIM + column, old + (new - old) / (1.0 + tl.exp(-lead)), mask=inside)


def merge_outputs(out: Tensor, part: Tensor, lead: Tensor) -> None:
    """`out` is contiguous fp32 [tokens, heads, dim], and is changed in place."""
    tokens, heads, dim = out.shape
    arguments = (part.contiguous(), out, lead.contiguous(), tokens, heads, dim)
    launch(merge_kernel, (triton.cdiv(tokens * heads, _ROWS),), *arguments, triton.next_power_of_2(dim), _ROWS)
