"""One new token per request on a paged cache. Requests that share pages fill one query tile and read them once.

A program attends to one range of keys for one KV head, and leaves a finished softmax, a part, for each of its requests.
A second kernel merges each request's parts by their log-sum-exp. `plan.py` makes the tables.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.attention.kernels.forward import LOG2_E
from vlkernels.ops.launching import architecture, launch, runtime_range

_TILE_BYTES = 16_384  # of keys, and as much of values. With three stages two programs fit on an H100's multiprocessor.
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)  # three stages at head size 256 take up to 129 KiB
_MERGED_PARTS, _MERGED_HEADS = 16, 4
_COMPARED_REQUESTS, _COMPARED_PAGES = 16, 256


@triton.jit(do_not_specialize=["requests", "table_stride"])
def common_pages_kernel(
    common_ptr: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    requests: tl.int32,
    table_stride: tl.int64,
    OTHERS: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    request, others = tl.program_id(0), tl.program_id(1) * OTHERS + tl.arange(0, OTHERS)
    own_pages = tl.load(pages + request)
    common = tl.minimum(tl.load(pages + others, mask=others < requests, other=0), own_pages)
    start = 0
    while start < tl.max(common):  # unrelated requests differ in the first round
        column = start + tl.arange(0, PAGES)[None, :]
        inside = column < common[:, None]
        mine = tl.load(table + request * table_stride + column, mask=column < own_pages, other=0)
        theirs = tl.load(table + others[:, None] * table_stride + column, mask=inside, other=0)
        common = tl.min(tl.where(inside & (mine != theirs), column, common[:, None]), 1)
        start += PAGES
    tl.store(common_ptr + request * requests + others, common, mask=others < requests)


@triton.jit(do_not_specialize=["table_stride"])
def decode_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    table: tl.tensor,
    tasks: tl.tensor,
    parts: tl.tensor,
    scale: tl.float32,
    table_stride: tl.int64,
    Q_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    task, kv_head = tasks + tl.program_id(0) // KV_HEADS * (3 + MEMBERS), (tl.program_id(0) % KV_HEADS).to(tl.int64)
    k_start, k_stop = tl.load(task), tl.load(task + 1)
    if k_start < k_stop:
        row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
        request = tl.load(task + 3 + row // GROUP, mask=row < MEMBERS * GROUP, other=-1).to(tl.int64)
        head = kv_head * GROUP + row % GROUP
        asked = (request >= 0)[:, None] & (column < DIM)
        q = tl.load(q_ptr + (request * Q_STRIDE + head * DIM)[:, None] + column, mask=asked, other=0.0)
        pages = table + tl.load(task + 3) * table_stride

        out = tl.zeros((ROWS, WIDTH), tl.float32)
        row_max, row_sum = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        for start in runtime_range(k_start, k_stop, BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            page = tl.load(pages + key // PAGE, mask=key < k_stop, other=0).to(tl.int64)
            offsets = (page * PAGE_STRIDE + key % PAGE * SLOT_STRIDE + kv_head * HEAD_STRIDE)[:, None] + column
            written = (key < k_stop)[:, None] & (column < DIM)  # the rest of a page may hold anything
            k = tl.load(k_ptr + offsets, mask=written, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            scores = tl.where((key < k_stop)[None, :], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            v = tl.load(v_ptr + offsets, mask=written, other=0.0)
            out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision="ieee")
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

        part = tl.load(parts + request * 2, mask=request >= 0, other=0).to(tl.int64) + tl.load(task + 2)
        place = part * (KV_HEADS * GROUP) + head
        tl.store(part_out + place[:, None] * DIM + column, out / row_sum[:, None], mask=asked)
        tl.store(part_lse + place, row_max + tl.log2(row_sum), mask=request >= 0)  # in base 2


@triton.jit
def decode_merge_kernel(
    out_ptr: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    parts: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)
    first, count = tl.load(parts + request * 2).to(tl.int64), tl.load(parts + request * 2 + 1)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    row_max, row_sum = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in runtime_range(0, count, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        place, there = (first + part) * HEADS + head[None, :], (part < count) & (head < HEADS)[None, :]
        lse = tl.load(part_lse + place, mask=there, other=float("-inf"))  # [PARTS, ROWS]
        wanted = there[:, :, None] & (column < DIM)[None, None, :]
        values = tl.load(part_out + place[:, :, None] * DIM + column[None, None, :], mask=wanted, other=0.0)
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        weights, rescale = tl.exp2(lse - new_max[None, :]), tl.exp2(row_max - new_max)
        out = out * rescale[:, None] + tl.sum(values * weights[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
    out = out / tl.where(count > 0, row_sum, 1.0)[:, None]
    inside = (head < HEADS)[:, None] & (column < DIM)[None, :]
    pointers = out_ptr + request * OUT_STRIDE + head[:, None] * DIM + column[None, :]
    tl.store(pointers, out.to(out_ptr.dtype.element_ty), mask=inside)


def common_pages(table: Tensor, pages: Tensor) -> Tensor:
    """[requests, requests] how many of their first `pages` entries two rows of the table have in common."""
    requests = len(pages)
    common = pages.new_empty((requests, requests))
    grid = (requests, triton.cdiv(requests, _COMPARED_REQUESTS))
    arguments = (common, table, pages, requests, table.stride(0), _COMPARED_REQUESTS, _COMPARED_PAGES)
    launch(common_pages_kernel, grid, *arguments)
    return common


def decode(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, table: Tensor, tasks: Tensor, parts: Tensor, room: int
) -> None:
    """`room` bounds the number of parts. The heads of one request lie side by side, in `q` and in `out`."""
    (requests, heads, dim), (_, page, kv_heads, _) = q.shape, k.shape
    group, members, width = heads // kv_heads, tasks.shape[1] - 3, max(16, triton.next_power_of_2(dim))
    rows = max(16, triton.next_power_of_2(members * group))
    pipelined = q.element_size() == 2 and (width <= 128 or architecture() in _LARGE_SHARED_MEMORY)
    part_out = q.new_empty((room, heads, dim), dtype=torch.float32)
    part_lse = q.new_empty((room, heads), dtype=torch.float32)
    launch(
        decode_kernel,
        (len(tasks) * kv_heads,),
        *(q, k, v, part_out, part_lse, table, tasks, parts, scale, table.stride(0), q.stride(0), *k.stride()[:3]),
        *(page, kv_heads, group, dim, members),
        ROWS=rows,
        BLOCK_N=min(64, max(16, _TILE_BYTES // (width * q.element_size()))),
        WIDTH=width,
        num_warps=4 if rows * width <= 8192 and q.element_size() == 2 else 8,
        num_stages=3 if pipelined else 1,
    )
    launch(
        decode_merge_kernel,
        (requests, triton.cdiv(heads, _MERGED_HEADS)),
        *(out, part_out, part_lse, parts, out.stride(0), heads, dim, _MERGED_PARTS, _MERGED_HEADS, width),
    )
