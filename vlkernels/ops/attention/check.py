"""The first-use check of an attention kernel, against a dense softmax."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from vlkernels.ops import checks
from vlkernels.ops.attention import naive
from vlkernels.ops.attention.backend import Backend, Triple
from vlkernels.ops.dtypes import dtype_name, sum_dtype
from vlkernels.ops.examples import layout_of, random_like


def attention_passes(
    name: str, label: str, backend: Backend, direction: str, qkv: Triple, into: torch.dtype | None
) -> bool:
    """`label` tells apart the kernels of one name. `into` is the dtype of the tensors that it accumulates in."""
    q = qkv[0]
    variant = _variant(label, direction, q.dtype, q.shape[2], into, *map(layout_of, qkv))
    return checks.passes(f"attention/{name}", variant, q, lambda: _error_ratio(backend, direction, qkv, into))


@cache
def _variant(label: str, direction: str, dtype: torch.dtype, dim: int, into: torch.dtype | None, *layouts: str) -> str:
    summary = [label, direction, dtype_name(dtype), f"head size {dim}", f"into {dtype_name(into)}" if into else ""]
    return f"{', '.join(filter(None, summary))}; {', '.join(layouts)}"


def _error_ratio(backend: Backend, direction: str, like: Triple, into: torch.dtype | None) -> float:
    """Two sequences on a shared prompt: a rectangle and a batch of triangles, with whole tiles and ragged ones."""
    prompt, own = (530, 200) if like[0].is_cuda else (140, 35)  # on a GPU, enough tiles to fill the pipeline
    queries, keys, generator = 2 * own, prompt + 2 * own, np.random.default_rng(0)
    spans = np.array([[0, prompt, 0, queries, 0], [prompt, keys - own, 0, own, 1], [keys - own, keys, own, queries, 1]])
    q, k, v = (random_like(x, rows, generator) for x, rows in zip(like, (queries, keys, keys), strict=True))
    dout, scale = random_like(q, queries, generator).contiguous(), q.shape[2] ** -0.5
    visible = naive.visible_mask(spans, queries, keys, q.device)
    plain, exact = (
        naive.dense([x.to(dtype) for x in (q, k, v, dout)], visible, scale, direction)
        for dtype in (q.dtype, torch.float64)
    )

    def start(result: Tensor, dtype: torch.dtype) -> Tensor:
        return random_like(result.contiguous().to(dtype), len(result), generator)

    if direction == "forward":
        if into is None:
            return checks.error_ratio(backend.forward(q, k, v, spans.tobytes(), scale), plain, exact)
        out, lse = start(exact[0], into), start(exact[1], sum_dtype(q.dtype))
        lse[:, ::3] = -torch.inf  # queries that have seen nothing yet
        plain, exact = naive.extended(out, lse, *plain), naive.extended(out.double(), lse.double(), *exact)
        return checks.error_ratio(backend.forward(q, k, v, spans.tobytes(), scale, (out, lse)), plain, exact)

    finished = exact[0].to(q.dtype).contiguous(), exact[1].to(sum_dtype(q.dtype))
    plain, exact, totals = plain[2:], exact[2:], None
    if into is not None:
        dq, dk, dv = totals = start(exact[0], into), start(exact[1], into), start(exact[2], into)
        plain, exact = ([dq + results[0], dk + results[1], dv + results[2]] for results in (plain, exact))
    return checks.error_ratio(backend.backward(dout, q, k, v, *finished, spans.tobytes(), scale, totals), plain, exact)
