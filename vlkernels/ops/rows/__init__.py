"""Gathering rows by a map built on the CPU, with a deterministic backward."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.layout.transfers import to_device
from vlkernels.ops.choice import EXAMPLE_ROWS, checked, random_rows, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.dtypes import sum_dtype as sum_dtype
from vlkernels.ops.rows import naive


class RowMap:
    """Output row r comes from source row `index[r]`, or from none if that is -1. A source row may serve many."""

    def __init__(self, index: Ints, source_rows: int, device: torch.device) -> None:
        users = np.flatnonzero(index >= 0)
        self.source_rows = source_rows
        self.index = to_device(index, device)
        self.users = to_device(users[np.argsort(index[users], kind="stable")], device)  # grouped by source row
        self.user_offsets = to_device(offsets_of(np.bincount(index[users], minlength=source_rows)), device)


def place_rows(
    source: Tensor, rows: RowMap, backend: str, base: Tensor | None = None, base_rows: RowMap | None = None
) -> Tensor:
    """`source` gathered by `rows`, plus `base`, which is gathered by `base_rows` if given. All are [rows, width].

    Frame features go in beside text embeddings with both maps, and DeepStack features onto hidden states with one.
    """
    assert len(source) == rows.source_rows, "the kernels do not check bounds"
    if base is not None:
        assert len(base) == (len(rows.index) if base_rows is None else base_rows.source_rows)
        source = source.to(base.dtype)
    return _PlaceRows.apply(source, rows, base, base_rows, backend)


class _PlaceRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, rows: RowMap, base: Tensor | None, base_rows: RowMap | None, backend: str
    ) -> Tensor:
        ctx.rows, ctx.base_rows, ctx.backend = rows, base_rows, backend
        return _place(source, rows.index, base, None if base_rows is None else base_rows.index, backend)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        def gradient(rows: RowMap | None) -> Tensor:
            return dout if rows is None else _sum_back(dout, rows.user_offsets, rows.users, ctx.backend)

        dsource = gradient(ctx.rows) if ctx.needs_input_grad[0] else None
        dbase = gradient(ctx.base_rows) if ctx.needs_input_grad[2] else None
        return dsource, None, dbase, None, None


@registered_op("place_rows")
def _place(source: Tensor, index: Tensor, base: Tensor | None, base_index: Tensor | None, backend: str) -> Tensor:
    run = _place_kernel if uses_kernel("place_rows", backend, source) else naive.place_rows
    return run(source, index, base, base_index)


@registered_op("place_rows_backward")
def _sum_back(dout: Tensor, user_offsets: Tensor, users: Tensor, backend: str) -> Tensor:
    run = _sum_back_kernel if uses_kernel("place_rows", backend, dout) else naive.sum_back
    return run(dout, user_offsets, users)


def _random_map(generator: np.random.Generator, device: torch.device) -> RowMap:
    return RowMap(generator.integers(-3, EXAMPLE_ROWS, EXAMPLE_ROWS).clip(min=-1), EXAMPLE_ROWS, device)


def _place_example(
    generator: np.random.Generator, source: Tensor, index: Tensor, base: Tensor | None, base_index: Tensor | None
) -> tuple[Tensor | None, ...]:
    source, base = random_rows(generator, source, base)
    rows, base_rows = (_random_map(generator, index.device).index for _ in range(2))
    return source, rows, base, None if base_index is None else base_rows


def _sum_back_example(generator: np.random.Generator, dout: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    rows = _random_map(generator, dout.device)
    return *random_rows(generator, dout), rows.user_offsets, rows.users


@checked("place_rows", "forward", naive.place_rows, _place_example)
def _place_kernel(source: Tensor, index: Tensor, base: Tensor | None, base_index: Tensor | None) -> Tensor:
    from vlkernels.ops.rows.kernel import place_rows_forward

    return place_rows_forward(source, index, base, base_index)


@checked("place_rows", "backward", naive.sum_back, _sum_back_example)
def _sum_back_kernel(dout: Tensor, user_offsets: Tensor, users: Tensor) -> Tensor:
    from vlkernels.ops.rows.kernel import place_rows_backward

    return place_rows_backward(dout, user_offsets, users)


@_place.register_fake
def _placed_shape(source: Tensor, index: Tensor, *_: Any) -> Tensor:
    return source.new_empty((index.shape[0], source.shape[1]))


@_sum_back.register_fake
def _summed_shape(dout: Tensor, user_offsets: Tensor, *_: Any) -> Tensor:
    return dout.new_empty((user_offsets.shape[0] - 1, dout.shape[1]))
