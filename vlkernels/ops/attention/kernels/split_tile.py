"""Tiles whose head dimension is a power of two plus a tail: 72 runs as 64 + 16, not as 128.

A split tile is a pair `(main, tail)`. Where the head size is a power of two the tail is a scalar that nothing reads.
"""

import triton
import triton.language as tl

from vlkernels.ops.launching import device_function


def split_head(dim: int) -> tuple[int, int]:
    main = 1 << (dim.bit_length() - 1)
    return main, 0 if main == dim else max(16, triton.next_power_of_2(dim - main))


@device_function
def _pointers(
    head: tl.tensor, start: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    # In this order each address is one wide multiply-add. Other orders cost the inner loop 2 to 5% more instructions.
    rows = tl.cast(start + tl.arange(0, ROWS), tl.int64)
    return (head + tl.arange(0, WIDTH)[None, :]) + rows[:, None] * STRIDE


@device_function
def load(
    head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Rows `start` onward of one head. With RAGGED, those from `stop` on are zero and are not read."""
    if RAGGED:
        inside = (tl.arange(0, ROWS) < stop - start)[:, None]
        main = tl.load(_pointers(head, start, STRIDE, ROWS, MAIN), mask=inside, other=0.0)
    else:
        main = tl.load(_pointers(head, start, STRIDE, ROWS, MAIN))
    tail = 0.0
    if TAIL > 0:
        wanted = (tl.arange(0, TAIL) < DIM - MAIN)[None, :]
        if RAGGED:
            wanted = wanted & inside
        tail = tl.load(_pointers(head + MAIN, start, STRIDE, ROWS, TAIL), mask=wanted, other=0.0)
    return main, tail


@device_function
def fetch(
    descriptor: tl.tensor,
    head_index: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """`load`, by TMA if there is a descriptor. A ragged tile never is: TMA would bring in the next sequence's rows."""
    if descriptor is None or RAGGED:
        tile = load(head, start, stop, STRIDE, ROWS, DIM, MAIN, TAIL, RAGGED)
    else:
        tile = descriptor.load([start, head_index, 0]).reshape(ROWS, MAIN), 0.0
    return tile


@device_function
def store(
    head: tl.tensor,
    tile: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Write the tile's rows before `stop`, or with ADD add them to what is there."""
    main, tail = tile
    if ADD and MAIN < 256:
        old_main, old_tail = load(head, start, stop, STRIDE, ROWS, DIM, MAIN, TAIL, True)
        main += old_main
        tail += old_tail
    inside = (tl.arange(0, ROWS) < stop - start)[:, None]
    if ADD and MAIN == 256:  # the old values would not fit the registers. Each has one writer, so the sum repeats.
        tl.atomic_add(_pointers(head, start, STRIDE, ROWS, MAIN), main, mask=inside, sem="relaxed")
    else:
        tl.store(_pointers(head, start, STRIDE, ROWS, MAIN), main.to(head.dtype.element_ty), mask=inside)
    if TAIL > 0:
        wanted = inside & (tl.arange(0, TAIL) < DIM - MAIN)[None, :]
        tl.store(_pointers(head + MAIN, start, STRIDE, ROWS, TAIL), tail.to(head.dtype.element_ty), mask=wanted)


@device_function
def zeros(ROWS: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    tail = 0.0
    if TAIL > 0:
        tail = tl.zeros((ROWS, TAIL), tl.float32)
    return tl.zeros((ROWS, MAIN), tl.float32), tail


@device_function
def widened(tile: tl.tuple, TAIL: tl.constexpr) -> tl.tuple:
    main, tail = tile
    if TAIL > 0:
        tail = tail.to(tl.float32)
    return main.to(tl.float32), tail


@device_function
def scaled(tile: tl.tuple, factor: tl.tensor, TAIL: tl.constexpr) -> tl.tuple:
    main, tail = tile
    if TAIL > 0:
        tail = tail * factor
    return main * factor, tail


@device_function
def row_products(a: tl.tuple, b: tl.tuple, TAIL: tl.constexpr) -> tl.tensor:
    """a @ b.T in fp32. "ieee" keeps fp32 inputs off TF32, and changes nothing for 16-bit ones."""
    product = tl.dot(a[0], tl.trans(b[0]), input_precision="ieee")
    if TAIL > 0:
        product = tl.dot(a[1], tl.trans(b[1]), product, input_precision="ieee")
    return product


@device_function
def add_weighted(total: tl.tuple, weights: tl.tensor, rows: tl.tuple, TAIL: tl.constexpr) -> tl.tuple:
    """total + weights @ rows"""
    main, tail = total
    weights = weights.to(rows[0].dtype)
    main = tl.dot(weights, rows[0], main, input_precision="ieee")
    if TAIL > 0:
        tail = tl.dot(weights, rows[1], tail, input_precision="ieee")
    return main, tail


@device_function
def add_atomically(
    head: tl.tensor,
    weights: tl.tensor,
    rows: tl.tuple,
    scale: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Add scale * weights.T @ rows to the fp32 rows from `start` on. `weights` is [len(rows), ROWS]."""
    weights = weights.to(rows[0].dtype)
    inside = (tl.arange(0, ROWS) < stop - start)[:, None] if RAGGED else None
    if ROWS < 64:  # wgmma needs 64 rows on the left
        main = tl.trans(tl.dot(tl.trans(rows[0]), weights, input_precision="ieee"))
    else:
        main = tl.dot(tl.trans(weights), rows[0], input_precision="ieee")
    tl.atomic_add(_pointers(head, start, STRIDE, ROWS, MAIN), main * scale, mask=inside, sem="relaxed")
    if TAIL > 0:
        wanted = (tl.arange(0, TAIL) < DIM - MAIN)[None, :]
        if RAGGED:
            wanted = wanted & inside
        tail = tl.dot(tl.trans(weights), rows[1], input_precision="ieee")
        tl.atomic_add(_pointers(head + MAIN, start, STRIDE, ROWS, TAIL), tail * scale, mask=wanted, sem="relaxed")
