"""The norm and the rotation of queries and keys."""

from typing import Any

from torch import Tensor

from vlkernels.backends.transformers.fused import is_fused_norm
from vlkernels.ops.rotary import norm_rotate
from vlkernels.ops.rotary.naive import rotate


def rotated(x: Tensor, norm: Any, cos: Tensor, sin: Tensor, backend: str) -> Tensor:
    """`x` is [rows, heads, dim], and the tables are [rows, dim] or narrower."""
    if not is_fused_norm(norm):
        return rotate(norm(x), cos, sin)
    if hasattr(norm, "variance_epsilon"):
        return norm_rotate(x, norm.weight, norm.variance_epsilon, cos, sin, backend)
    return norm_rotate(x, norm.weight, norm.eps, cos, sin, backend, zero_centered=True)
