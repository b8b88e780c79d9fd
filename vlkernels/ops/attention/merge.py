"""Extending a softmax by a library kernel's result over more keys."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.ops.choice import checked, random_rows, uses_kernel


def merge(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor, backend: str) -> None:
    """In place. `lse` may be -inf; `part_lse` is not."""
    (_kernel if uses_kernel("merge", backend, out) else _reference)(out, part_out, (part_lse - lse).T)
    lse.copy_(torch.logaddexp(lse, part_lse))


def _reference(out: Tensor, part: Tensor, lead: Tensor) -> Tensor:
    """`lead` is [tokens, heads]: the new keys' log-sum-exp less the old keys'."""
    return out.lerp_(part.to(out.dtype), torch.sigmoid(lead)[..., None])


def _example(generator: np.random.Generator, *arguments: Tensor) -> list[Any]:
    out, part, lead = random_rows(generator, *arguments)
    lead[::3] = torch.inf  # queries that have seen nothing yet
    return [out, part, lead]


@checked("merge", "forward", _reference, _example)
def _kernel(out: Tensor, part: Tensor, lead: Tensor) -> Tensor:
    from vlkernels.ops.attention.kernels.merge import merge_outputs

    merge_outputs(out, part, lead.T)
    return out
