"""The row-placing kernel against plain indexing."""

import numpy as np
import pytest
import torch

from tests.support.attention import DEVICE
from vlkernels.ops.rows import RowMap, place_rows


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("base_kind", ["none", "whole", "mapped"])
@pytest.mark.parametrize(("rows", "source_rows"), [(45, 19), (5, 0), (0, 3)])
def test_values_and_gradients(rows, source_rows, base_kind, dtype, backend):
    index, base_index = np.random.default_rng(0).integers(-1, [[source_rows], [7]], (2, rows))
    source, base, dout = (
        torch.randn(count, 300).to(DEVICE, dtype).requires_grad_()
        for count in (source_rows, 7 if base_kind == "mapped" else rows, rows)
    )

    def indexed(tensor, index):
        return torch.nn.functional.pad(tensor.double(), (0, 0, 0, 1))[index]  # row -1 is zeros

    extra = {"none": (), "whole": (base,), "mapped": (base, RowMap(base_index, 7, source.device))}[base_kind]
    actual = place_rows(source, RowMap(index, source_rows, source.device), backend, *extra)
    expected = indexed(source, index)
    if extra:
        expected = expected + (indexed(base, base_index) if base_kind == "mapped" else base)
    leaves = (source, *extra[:1])
    torch.testing.assert_close(actual, expected.to(dtype))
    torch.testing.assert_close(torch.autograd.grad(actual, leaves, dout), torch.autograd.grad(expected, leaves, dout))
