"""Other attention implementations, behind our signature: [tokens, heads, dim] in and out."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import vlkernels as vlk
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention import library_flash
from vlkernels.ops.attention.choice import why_unsupported

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Unavailable(Exception):
    """A peer that is not installed, or cannot run this case. It is named in the results as skipped."""


@dataclass(frozen=True)
class Shape:
    """One sequence, `count` frame pairs, or a prompt with `count` completions."""

    kind: str
    length: int
    count: int = 1
    completion: int = 0

    @property
    def mask(self) -> vlk.Mask:
        if self.kind == "shared_prefix":
            return vlk.Mask.shared_prefix([(self.length, [self.completion] * self.count)])
        return getattr(vlk.Mask, self.kind)([self.length] * self.count)


def require(module: str, q: Tensor | None = None) -> Any:
    """Given q, the module also needs it to be on a GPU."""
    if q is not None and not q.is_cuda:
        raise Unavailable("needs a GPU")
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise Unavailable(f"cannot be imported ({type(error).__name__})") from error


def ours(backend: str, shape: Shape, q: Tensor, k: Tensor) -> Attend:
    if backend == "triton":
        require("triton", q)
    if backend != "auto" and (reason := why_unsupported(backend, q)):
        raise Unavailable(reason)
    return partial(vlk.attention, mask=shape.mask, backend=backend)


def _batched(shape: Shape, attend: Attend) -> Attend:
    """For peers that take [batch, length, heads, dim], and have no shared prompts."""
    if shape.kind == "shared_prefix":
        raise Unavailable("has no shared prompts")
    return lambda q, k, v: attend(*(x.unflatten(0, (shape.count, -1)) for x in (q, k, v))).reshape(q.shape)


def sdpa(kernel: SDPBackend | None, shape: Shape, q: Tensor, k: Tensor) -> Attend:
    if kernel == SDPBackend.CUDNN_ATTENTION:
        require("torch", q)

    def attend(*qkv: Tensor) -> Tensor:
        with nullcontext() if kernel is None else sdpa_kernel(kernel):
            heads_first = (x.transpose(1, 2) for x in qkv)
            return scaled_dot_product_attention(
                *heads_first, is_causal=shape.kind == "causal", enable_gqa=True
            ).transpose(1, 2)

    return _batched(shape, attend)


def stock_sdpa(shape: Shape, q: Tensor, k: Tensor) -> Attend:
    """With the kernel that PyTorch picks. Of a group it runs the first sample, and gives only that one's rows."""
    rows = shape.length + shape.completion if shape.kind == "shared_prefix" else len(q)
    attend = sdpa(None, Shape("causal", rows) if shape.kind == "shared_prefix" else shape, q, k)
    return lambda *qkv: attend(*(qkv if rows == len(q) else (x[:rows] for x in qkv)))


def flex(shape: Shape, q: Tensor, k: Tensor) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not q.is_cuda and (q.requires_grad or len(q) > 1024):
        raise Unavailable("has no backward on a CPU, and is only checked there")
    spans = torch.from_numpy(spans_of(shape.mask)).to(q.device)
    k_start, _, q_start, stop, causal = spans.repeat_interleave(spans[:, 1] - spans[:, 0], dim=0).T.contiguous()
    first = q_start + causal * (torch.arange(len(q), device=q.device) - k_start)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key if shape.kind == "causal" else (first[key] <= query) & (query < stop[key])

    torch.compiler.reset()  # or the shapes before this one count towards the limit on recompiles
    build, run = (torch.compile(f, dynamic=False) if q.is_cuda else f for f in (create_block_mask, flex_attention))
    blocks = build(visible, None, None, len(q), len(q), q.device)
    return lambda *qkv: run(*map(_heads_first, qkv), block_mask=blocks, enable_gqa=True)[0].transpose(0, 1)


def flash_attn(shape: Shape, q: Tensor, k: Tensor) -> Attend:
    if reason := why_unsupported("flash", q):
        raise Unavailable(reason)
    best = library_flash.installed(torch.cuda.get_device_capability()[0])[0]
    module = require(library_flash.GENERATIONS[best.generation][0])

    def attend(*qkv: Tensor) -> Tensor:
        result = module.flash_attn_func(*qkv, causal=shape.kind == "causal")
        return result[0] if isinstance(result, tuple) else result

    return _batched(shape, attend)


def transformer_engine(shape: Shape, q: Tensor, k: Tensor) -> Attend:
    kind = "causal" if shape.kind == "causal" else "no_mask"
    module = require("transformer_engine.pytorch", q).DotProductAttention(
        q.shape[1], q.shape[2], num_gqa_groups=k.shape[1], qkv_format="bshd", attn_mask_type=kind
    )
    return _batched(shape, module)


def prefix_grouper(shape: Shape, q: Tensor, k: Tensor) -> Attend:
    if shape.kind != "shared_prefix":
        raise Unavailable("is for shared prompts only")
    grouper = require("prefix_grouper").PrefixGrouper([[shape.length, *[shape.completion] * shape.count]], q.device)
    return lambda *qkv: grouped_attention(grouper, *map(_heads_first, qkv))[0]


def grouped_attention(grouper: Any, *qkv: Tensor) -> Tensor:
    """Run Prefix Grouper on SDPA, from [1, heads, tokens, dim] to [1, tokens, heads, dim]."""

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        corner = causal_lower_right(q.shape[2], k.shape[2])
        return scaled_dot_product_attention(q, k, v, corner, enable_gqa=True).transpose(1, 2)

    return grouper.forward(attend, *qkv)


def _heads_first(x: Tensor) -> Tensor:
    return rearrange(x, "t h d -> 1 h t d")


IMPLEMENTATIONS: dict[str, Callable[[Shape, Tensor, Tensor], Attend]] = {
    **{f"vlkernels {backend}": partial(ours, backend) for backend in ("auto", "triton", "torch", "cudnn", "flash")},
    "stock SDPA": stock_sdpa,
    "SDPA flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlexAttention": flex,
    "flash-attn": flash_attn,
    "Transformer Engine": transformer_engine,
    "PrefixGrouper": prefix_grouper,
}
