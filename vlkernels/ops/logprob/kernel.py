"""A token's log-prob and the entropy, from a row of logits that is read once and never copied to fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import device_function, launch, runtime_range

_BLOCK = 4096


@device_function
def _scaled_logits(row: tl.tensor, columns: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Held above -inf, so that a banned token adds 0 to the entropy and not NaN. A NaN logit stays NaN."""
    logits = tl.load(row + columns, mask=columns < WIDTH, other=float("-inf")).to(tl.float32) * factor
    return tl.where(logits < -1e30, -1e30, logits)


@triton.jit
def logprob_fwd_kernel(
    logits_ptr: tl.tensor,
    targets: tl.tensor,
    results: tl.tensor,
    factor: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_max, row_sum, spread = (
        tl.full((), -1e30, tl.float32),
        tl.full((), 0.0, tl.float32),
        tl.full((), 0.0, tl.float32),
    )
    for start in runtime_range(0, WIDTH, BLOCK):
        logits = _scaled_logits(logits_ptr + row * WIDTH, start + tl.arange(0, BLOCK), factor, WIDTH)
        new_max = tl.maximum(row_max, tl.max(logits, 0))
        weights, rescale = tl.exp(logits - new_max), tl.exp(row_max - new_max)
        # The weighted distance below the maximum. Summing the logits themselves would cancel when the policy is sure.
        spread = rescale * (spread + row_sum * (new_max - row_max)) + tl.sum(weights * (new_max - logits), 0)
        row_sum, row_max = row_sum * rescale + tl.sum(weights, 0), new_max
    chosen = tl.load(logits_ptr + row * WIDTH + tl.load(targets + row)).to(tl.float32) * factor
    tl.store(results + row * 3, chosen - row_max - tl.log(row_sum))
    tl.store(results + row * 3 + 1, tl.log(row_sum) + spread / row_sum)
    tl.store(results + row * 3 + 2, row_max + tl.log(row_sum))


@triton.jit
def logprob_bwd_kernel(
    dlogits: tl.tensor,
    logits_ptr: tl.tensor,
    targets: tl.tensor,
    results: tl.tensor,
    dresults: tl.tensor,
    factor: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entropy, lse = tl.load(results + row * 3 + 1), tl.load(results + row * 3 + 2)
    dlogprob, dentropy = tl.load(dresults + row * 3), tl.load(dresults + row * 3 + 1)
    logprobs = _scaled_logits(logits_ptr + row * WIDTH, columns, factor, WIDTH) - lse
    chosen = tl.where(columns == tl.load(targets + row), dlogprob, 0.0)
    gradient = (chosen - tl.exp(logprobs) * (dlogprob + dentropy * (logprobs + entropy))) * factor
    tl.store(dlogits + row * WIDTH + columns, gradient.to(dlogits.dtype.element_ty), mask=columns < WIDTH)


def forward(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[rows, 3] in fp32: the target's log-prob, the entropy, and the log-sum-exp, which is only for backward."""
    results = logits.new_empty((len(logits), 3), dtype=torch.float32)
    arguments = (logits.contiguous(), targets.contiguous(), results, 1 / temperature)
    launch(logprob_fwd_kernel, (len(logits),), *arguments, WIDTH=logits.shape[1], BLOCK=_BLOCK, num_warps=8)
    return results


def backward(dresults: Tensor, logits: Tensor, targets: Tensor, results: Tensor, temperature: float) -> Tensor:
    dlogits, grid = logits.new_empty(logits.shape), (len(logits), triton.cdiv(logits.shape[1], _BLOCK))
    arguments = (dlogits, *map(Tensor.contiguous, (logits, targets, results, dresults)), 1 / temperature)
    launch(logprob_bwd_kernel, grid, *arguments, WIDTH=logits.shape[1], BLOCK=_BLOCK, num_warps=8)
    return dlogits
