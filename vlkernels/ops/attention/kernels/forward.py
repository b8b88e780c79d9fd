"""Flash attention over a span table, forward. One program owns one query tile of one head."""

import triton
import triton.language as tl

from vlkernels.ops.attention.kernels import split_tile
from vlkernels.ops.launching import device_function, runtime_range

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
MASKED_BLOCK_N = tl.constexpr(64)  # wider masked tiles would spill, and waste more at ragged ends


@device_function
def read_query_tile(tiles: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """This program's head and schedule row. Heads that share keys run side by side, so the keys stay in L2."""
    head = (tl.program_id(1) * GROUP + tl.program_id(0) % GROUP).to(tl.int64)
    tile = tiles + (tl.program_id(0) // GROUP) * 4
    return head, tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)


@device_function
def read_key_range(
    ranges: tl.tensor, index: tl.tensor, q_start: tl.tensor, q_stop: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Key tiles before `full_stop` are whole and seen by every query. Those from there to `k_stop` need the mask."""
    k_start, k_stop, lead = (
        tl.load(ranges + index * 3),
        tl.load(ranges + index * 3 + 1),
        tl.load(ranges + index * 3 + 2),
    )
    full_stop = k_start + (tl.minimum(k_stop, q_start + lead + 1) - k_start) // BLOCK_N * BLOCK_N
    return k_start, full_stop, tl.minimum(k_stop, q_stop + lead), lead


@device_function
def read_again(start: tl.tensor, tile: tl.tensor, MAIN: tl.constexpr) -> tl.tensor:
    """A tile's first row, after the loops. The widest heads have no registers to keep addresses from before them."""
    if MAIN == 256:
        start = tl.load(tile, volatile=True)
    return start


@device_function
def visible_keys(last_key: tl.tensor, start: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK_N)[None, :] <= (last_key - start)[:, None]


@device_function
def _attend(
    out: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    q: tl.tuple,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    kv_head: tl.tensor,
    k_head: tl.tensor,
    v_head: tl.tensor,
    k_start: tl.tensor,
    k_stop: tl.tensor,
    last_key: tl.tensor,
    scale_log2: tl.tensor,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    # A masked loop runs once or twice; pipelining it would only cost registers.
    for start in runtime_range(k_start, k_stop, BLOCK_N, num_stages=1 if MASKED else None):
        k = split_tile.fetch(k_tma, kv_head, k_head, start, k_stop, K_STRIDE, BLOCK_N, DIM, MAIN, TAIL, MASKED)
        scores = split_tile.row_products(q, k, TAIL)  # [BLOCK_M, BLOCK_N]
        if MASKED:
            scores = tl.where(visible_keys(last_key, start, BLOCK_N), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
        weights = tl.exp2(scores * scale_log2 - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        v = split_tile.fetch(v_tma, kv_head, v_head, start, k_stop, V_STRIDE, BLOCK_N, DIM, MAIN, TAIL, MASKED)
        out = split_tile.add_weighted(split_tile.scaled(out, rescale[:, None], TAIL), weights, v, TAIL)
    return out, row_max, row_sum


@triton.jit(do_not_specialize=["q_head_step", "k_head_step", "v_head_step", "queries"])
def attention_fwd_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    tiles: tl.tensor,
    ranges: tl.tensor,
    scale: tl.float32,
    queries: tl.int64,
    q_head_step: tl.int64,
    k_head_step: tl.int64,
    v_head_step: tl.int64,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    head, q_start, q_stop, first_range, last_range = read_query_tile(tiles, GROUP)
    rows = q_start + tl.arange(0, BLOCK_M)
    k_head = k_ptr + head // GROUP * k_head_step * STEP
    v_head = v_ptr + head // GROUP * v_head_step * STEP
    out_head, lse_rows = out_ptr + head * DIM, lse_ptr + head * queries + rows
    q = split_tile.load(q_ptr + head * q_head_step * STEP, q_start, q_stop, Q_STRIDE, BLOCK_M, DIM, MAIN, TAIL, True)

    # A finished softmax is a running one with its log-sum-exp as the maximum and a sum of 1, so merging is free.
    row_sum = tl.full((BLOCK_M,), 1.0, tl.float32)
    if ACCUMULATE:
        out = split_tile.load(out_head, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL, True)
        out = split_tile.widened(out, TAIL)
        row_max = tl.load(lse_rows, mask=rows < q_stop, other=0.0) * LOG2_E
    else:
        out = split_tile.zeros(BLOCK_M, MAIN, TAIL)
        row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)

    for index in runtime_range(first_range, last_range):
        k_start, full_stop, k_stop, lead = read_key_range(ranges, index, q_start, q_stop, BLOCK_N)
        last_key = tl.minimum(rows + lead, k_stop - 1)
        for masked in tl.static_range(2):
            out, row_max, row_sum = _attend(
                out, row_max, row_sum, q, k_tma, v_tma, (head // GROUP).to(tl.int32), k_head, v_head,
                full_stop if masked else k_start, k_stop if masked else full_stop, last_key, scale * LOG2_E,
                K_STRIDE, V_STRIDE, MASKED_BLOCK_N if masked and BLOCK_N > MASKED_BLOCK_N else BLOCK_N,
                DIM, MAIN, TAIL, masked,
            )  # fmt: skip

    q_start = read_again(q_start, tiles + (tl.program_id(0) // GROUP) * 4, MAIN)
    out = split_tile.scaled(out, (1.0 / row_sum)[:, None], TAIL)
    split_tile.store(out_head, out, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL, False)
    tl.store(lse_rows, (row_max + tl.log2(row_sum)) * LN_2, mask=rows < q_stop)
