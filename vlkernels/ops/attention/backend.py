"""What an attention back end does."""

from typing import Protocol

import torch
from torch import Tensor

from vlkernels.ops.dtypes import sum_dtype

Triple = tuple[Tensor, Tensor, Tensor]


class Backend(Protocol):
    """`spans` is a span table as bytes. `out` is [queries, heads, dim] and `lse` is [heads, queries].

    Without `into`, results are new contiguous tensors in the inputs' dtype. With it they are merged or added into
    those tensors, as a ring step needs. They are fp32, but `out` may have the inputs' dtype.
    A query that sees nothing has output 0 and log-sum-exp -inf.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, spans: bytes, scale: float, into: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        spans: bytes,
        scale: float,
        into: Triple | None = None,
    ) -> Triple: ...


def empty_softmax(q: Tensor, out_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp of queries that have seen no key yet."""
    dtype = sum_dtype(q.dtype)
    return q.new_zeros(q.shape, dtype=out_dtype or dtype), q.new_full((q.shape[1], q.shape[0]), -torch.inf, dtype=dtype)


def zero_gradient(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=sum_dtype(tensor.dtype))
