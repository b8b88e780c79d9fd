"""Flash attention over a span table, backward, in two forms.

With seven matrix products, one kernel owns query tiles and writes dQ, and the other owns key tiles and writes dK and
dV. Every sum has one owner and one order, so repeats are bit-identical. With five, the second kernel also adds its
share of dQ, by atomics in any order. Where dK and dV do not fit the registers together, that kernel is launched once
for each, which costs one more product.
"""

import triton
import triton.language as tl

from vlkernels.ops.attention.kernels import split_tile
from vlkernels.ops.attention.kernels.forward import LOG2_E, read_again, read_key_range, read_query_tile, visible_keys
from vlkernels.ops.launching import device_function, runtime_range


@device_function
def _store_delta(
    delta_rows: tl.tensor,
    out_head: tl.tensor,
    dout: tl.tuple,
    q_start: tl.tensor,
    q_stop: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """Each row's dot product of the output and its gradient."""
    out = split_tile.load(out_head, q_start, q_stop, STRIDE, BLOCK_M, DIM, MAIN, TAIL, True)
    delta = tl.sum(out[0].to(tl.float32) * dout[0].to(tl.float32), 1)
    if TAIL > 0:
        delta += tl.sum(out[1].to(tl.float32) * dout[1].to(tl.float32), 1)
    tl.store(delta_rows, delta, mask=tl.arange(0, BLOCK_M) < q_stop - q_start)
    return delta


@triton.jit(do_not_specialize=["queries"])
def attention_delta_kernel(
    out_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    tiles: tl.tensor,
    queries: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """For the five-product form, which has no dQ kernel to write delta."""
    head, q_start, q_stop, _, _ = read_query_tile(tiles, 1)
    dout = split_tile.load(dout_ptr + head * DIM, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL, True)
    delta_rows = delta_ptr + head * queries + q_start + tl.arange(0, BLOCK_M)
    _store_delta(delta_rows, out_ptr + head * DIM, dout, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL)


@device_function
def _sum_dq(
    dq: tl.tuple,
    q: tl.tuple,
    dout: tl.tuple,
    lse_log2: tl.tensor,
    delta: tl.tensor,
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
    for start in runtime_range(k_start, k_stop, BLOCK_N, num_stages=1 if MASKED else None):
        k = split_tile.fetch(k_tma, kv_head, k_head, start, k_stop, K_STRIDE, BLOCK_N, DIM, MAIN, TAIL, MASKED)
        v = split_tile.fetch(v_tma, kv_head, v_head, start, k_stop, V_STRIDE, BLOCK_N, DIM, MAIN, TAIL, MASKED)
        scores = split_tile.row_products(q, k, TAIL)  # [BLOCK_M, BLOCK_N]
        if MASKED:
            scores = tl.where(visible_keys(last_key, start, BLOCK_N), scores, float("-inf"))
        weights = tl.exp2(scores * scale_log2 - lse_log2[:, None])
        dscores = weights * (split_tile.row_products(dout, v, TAIL) - delta[:, None])
        dq = split_tile.add_weighted(dq, dscores, k, TAIL)
    return dq


@triton.jit(do_not_specialize=["q_head_step", "k_head_step", "v_head_step", "queries"])
def attention_dq_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dq_ptr: tl.tensor,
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
    """Also writes delta, for the dK and dV kernel."""
    head, q_start, q_stop, first_range, last_range = read_query_tile(tiles, GROUP)
    rows = q_start + tl.arange(0, BLOCK_M)
    k_head = k_ptr + head // GROUP * k_head_step * STEP
    v_head = v_ptr + head // GROUP * v_head_step * STEP
    q = split_tile.load(q_ptr + head * q_head_step * STEP, q_start, q_stop, Q_STRIDE, BLOCK_M, DIM, MAIN, TAIL, True)
    dout = split_tile.load(dout_ptr + head * DIM, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL, True)
    delta_rows, out_head = delta_ptr + head * queries + rows, out_ptr + head * DIM
    delta = _store_delta(delta_rows, out_head, dout, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL)
    lse_log2 = tl.load(lse_ptr + head * queries + rows, mask=rows < q_stop, other=0.0) * LOG2_E

    dq = split_tile.zeros(BLOCK_M, MAIN, TAIL)
    for index in runtime_range(first_range, last_range):
        k_start, full_stop, k_stop, lead = read_key_range(ranges, index, q_start, q_stop, BLOCK_N)
        last_key = tl.minimum(rows + lead, k_stop - 1)
        for masked in tl.static_range(2):
            dq = _sum_dq(
                dq, q, dout, lse_log2, delta, k_tma, v_tma, (head // GROUP).to(tl.int32), k_head, v_head,
                full_stop if masked else k_start, k_stop if masked else full_stop, last_key, scale * LOG2_E,
                K_STRIDE, V_STRIDE, BLOCK_N, DIM, MAIN, TAIL, masked,
            )  # fmt: skip

    dq = split_tile.scaled(dq, scale, TAIL)
    split_tile.store(dq_ptr + head * DIM, dq, q_start, q_stop, HEADS * DIM, BLOCK_M, DIM, MAIN, TAIL, ACCUMULATE)


@device_function
def _sum_dkv(
    dk: tl.tuple,
    dv: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    q_tma: tl.tensor,
    dout_tma: tl.tensor,
    first_head: tl.tensor,
    q_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    queries: tl.tensor,
    q_head_stride: tl.tensor,
    q_start: tl.tensor,
    q_stop: tl.tensor,
    first_query: tl.tensor,
    is_key: tl.tensor,
    scale: tl.tensor,
    Q_STRIDE: tl.constexpr,
    DOUT_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    scale_log2 = scale * LOG2_E
    # One loop over query tiles and the heads of the group: nested loops would spill, and restart the pipeline.
    steps = (q_stop - q_start + BLOCK_M - 1) // BLOCK_M * GROUP
    for step in runtime_range(steps, num_stages=1 if MASKED else None):
        member, start = step % GROUP, q_start + step // GROUP * BLOCK_M
        rows = start + tl.arange(0, BLOCK_M)
        lse_head, delta_head = lse_ptr + member * queries, delta_ptr + member * queries
        q = split_tile.fetch(
            q_tma,
            first_head + member,
            q_ptr + member * q_head_stride,
            start,
            q_stop,
            Q_STRIDE,
            BLOCK_M,
            DIM,
            MAIN,
            TAIL,
            MASKED,
        )
        dout = split_tile.fetch(
            dout_tma,
            first_head + member,
            dout_ptr + member * DIM,
            start,
            q_stop,
            DOUT_STRIDE,
            BLOCK_M,
            DIM,
            MAIN,
            TAIL,
            MASKED,
        )
        scores = split_tile.row_products(k, q, TAIL)  # [BLOCK_N, BLOCK_M]
        if MASKED:
            # An infinite log-sum-exp gives the rows past the end a weight of 0.
            lse = tl.load(lse_head + rows, mask=rows < q_stop, other=float("inf"))
            delta = tl.load(delta_head + rows, mask=rows < q_stop, other=0.0)
            scores = tl.where(tl.arange(0, BLOCK_M)[None, :] >= (first_query - start)[:, None], scores, float("-inf"))
        else:
            lse, delta = tl.load(lse_head + rows), tl.load(delta_head + rows)
        exponents = scores * scale_log2 - (lse * LOG2_E)[None, :]
        # A key past the end scores 0, so its weight may overflow into dQ. With a tail the weight is capped at 1, and
        # otherwise the key is dropped below: each form spills at the other's head size.
        if dq_ptr is not None and TAIL > 0:
            exponents = tl.minimum(exponents, 0.0, propagate_nan=tl.PropagateNan.ALL)
        weights = tl.exp2(exponents)
        if WITH_DV:
            dv = split_tile.add_weighted(dv, weights, dout, TAIL)
        if WITH_DK:
            dscores = weights * (split_tile.row_products(v, dout, TAIL) - delta[None, :])
            dk = split_tile.add_weighted(dk, dscores, q, TAIL)
        if dq_ptr is not None:
            if TAIL == 0:
                dscores = tl.where(is_key[:, None], dscores, 0.0)
            split_tile.add_atomically(
                dq_ptr + (first_head + member) * DIM, dscores, k, scale, start, q_stop,
                DOUT_STRIDE, BLOCK_M, DIM, MAIN, TAIL, MASKED,
            )  # fmt: skip
    return dk, dv


@triton.jit(do_not_specialize=["q_head_step", "k_head_step", "v_head_step", "queries"])
def attention_dkv_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    q_tma: tl.tensor,
    dout_tma: tl.tensor,
    tiles: tl.tensor,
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
    """Either of `dk_ptr` and `dv_ptr` may be None. Given `dq_ptr` with `dk_ptr`, it also adds into that."""
    kv_head = tl.program_id(1).to(tl.int64)
    tile = tiles + tl.program_id(0) * 5
    k_start, k_stop = tl.load(tile), tl.load(tile + 1)
    q_start, q_stop, causal = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    k = split_tile.load(k_ptr + kv_head * k_head_step * STEP, k_start, k_stop, K_STRIDE, BLOCK_N, DIM, MAIN, TAIL, True)
    v = split_tile.load(v_ptr + kv_head * v_head_step * STEP, k_start, k_stop, V_STRIDE, BLOCK_N, DIM, MAIN, TAIL, True)

    # Whole query tiles are counted back from the end, so the ragged one and the diagonal share one masked loop.
    first_query = q_start + causal * tl.arange(0, BLOCK_N)
    full_start = q_stop - (q_stop - q_start - causal * (k_stop - k_start)) // BLOCK_M * BLOCK_M

    dk, dv = split_tile.zeros(BLOCK_N, MAIN, TAIL), split_tile.zeros(BLOCK_N, MAIN, TAIL)
    head = kv_head * GROUP
    for masked in tl.static_range(2):
        dk, dv = _sum_dkv(
            dk, dv, k, v, q_tma, dout_tma, head.to(tl.int32), q_ptr + head * q_head_step * STEP, dout_ptr + head * DIM,
            lse_ptr + head * queries, delta_ptr + head * queries, dq_ptr, queries, q_head_step * STEP,
            q_start if masked else full_start, full_start if masked else q_stop, first_query,
            tl.arange(0, BLOCK_N) < k_stop - k_start, scale,
            Q_STRIDE, HEADS * DIM, GROUP, BLOCK_M, DIM, MAIN, TAIL, dk_ptr is not None, dv_ptr is not None, masked,
        )  # fmt: skip

    STRIDE: tl.constexpr = HEADS // GROUP * DIM
    k_start = read_again(k_start, tile, MAIN)
    if dk_ptr is not None:
        dk = split_tile.scaled(dk, scale, TAIL)
        split_tile.store(dk_ptr + kv_head * DIM, dk, k_start, k_stop, STRIDE, BLOCK_N, DIM, MAIN, TAIL, ACCUMULATE)
    if dv_ptr is not None:
        split_tile.store(dv_ptr + kv_head * DIM, dv, k_start, k_stop, STRIDE, BLOCK_N, DIM, MAIN, TAIL, ACCUMULATE)
