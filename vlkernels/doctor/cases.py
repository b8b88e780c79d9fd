"""Each fused kernel as a function of a back end's name, at an 8B model's widths. "torch" is the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlkernels.generation.kv_cache import PAGE_SIZE
from vlkernels.ops.add_layer_norm import add_layer_norm
from vlkernels.ops.attention.merge import merge
from vlkernels.ops.decode import decode_attention
from vlkernels.ops.decode.plan import DecodePlanner, group_table
from vlkernels.ops.dtypes import sum_dtype
from vlkernels.ops.gelu import gelu
from vlkernels.ops.logprob import token_logprobs
from vlkernels.ops.rms_norm import add_rms_norm, rms_norm
from vlkernels.ops.rotary import norm_rotate, rotate_qkv
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.ops.step_lora import StackedAdapters, step_updates
from vlkernels.ops.swiglu import swiglu


@dataclass(frozen=True)
class Case:
    function: Callable[..., Tensor | Sequence[Tensor]]  # of a back end's name and the inputs
    inputs: Sequence[Tensor]

    def run(self, backend: str, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Return the outputs, and the inputs' gradients for fixed random gradients of those."""
        inputs = [x.detach().to(dtype or x.dtype).requires_grad_() for x in self.inputs]
        result = self.function(backend, *inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not outputs[0].requires_grad:
            return outputs
        douts = [_pattern(out, place) for place, out in enumerate(outputs)]
        return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, inputs, douts)]


def random_tensor(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def fused_cases(tokens: int, dtype: torch.dtype, device: torch.device, vocabulary: int = 151_936) -> dict[str, Case]:
    def random(*shape: int) -> Tensor:
        return random_tensor(*shape, dtype=dtype, device=device)

    def tables(dim: int) -> tuple[Tensor, Tensor]:
        angles = (6 * torch.rand(tokens, dim // 2, device=device)).repeat(1, 2)
        return angles.cos(), angles.sin()

    def merged(backend: str, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> Tensor:
        out, lse, part_lse = (x.detach().to(sum_dtype(x.dtype), copy=True) for x in (out, lse, part_lse))
        lse[0] = -torch.inf  # a head that has seen nothing yet
        merge(out, lse, part.detach(), part_lse, backend)
        return out

    def adapted(backend: str, x: Tensor, downs: Tensor, ups: Tensor) -> list[Tensor]:
        return step_updates(x.detach(), StackedAdapters(downs.detach(), ups.detach(), [4096, 1024, 1024]), backend)

    tower, decoder = tables(72), [table.to(dtype) for table in tables(128)]
    rows = RowMap(np.random.default_rng(0).integers(-1, tokens, tokens), tokens, device)
    targets = torch.randint(vocabulary, (tokens // 16 + 2,), device=device)
    return {
        "add_layer_norm": Case(
            lambda backend, *x: add_layer_norm(*x, eps=1e-6, backend=backend),  # type: ignore[misc]
            [random(tokens, 1152), random(tokens, 1152), random(1152), random(1152)],
        ),
        "rotary": Case(lambda backend, qkv: rotate_qkv(qkv, *tower, backend), [random(tokens, 3, 16, 72)]),
        "gelu": Case(lambda backend, x: gelu(x, backend), [3 * random(tokens, 4304)]),
        "rms_norm": Case(
            lambda backend, x, update, w: (rms_norm(x, w, 1e-6, backend), *add_rms_norm(x, update, w, 1e-6, backend)),
            [random(tokens, 4096), random(tokens, 4096), random(4096)],
        ),
        "swiglu": Case(
            lambda backend, gate, up: swiglu(gate, up, backend), [3 * random(tokens, 12288), random(tokens, 12288)]
        ),
        "norm_rotary": Case(
            lambda backend, x, weight: norm_rotate(x, weight, 1e-6, decoder[0], decoder[1], backend),
            [random(tokens, 32, 128), random(128)],
        ),
        "logprob": Case(
            lambda backend, logits: token_logprobs(logits, targets, 0.8, True, backend),
            [3 * random(len(targets), vocabulary)],
        ),
        "place_rows": Case(
            lambda backend, source, base: place_rows(source, rows, backend, base),
            [random(tokens, 4096), random(tokens, 4096)],
        ),
        "merge": Case(
            merged, [random(tokens, 32, 128), random(32, tokens), random(tokens, 32, 128), random(32, tokens)]
        ),
        "step_lora": Case(adapted, [random(min(tokens, 16), 4096), random(3, 32, 4096) / 64, random(3, 4096, 32) / 6]),
        "decode": decode_case(tokens + 2 * PAGE_SIZE, min(16, 2 + tokens // 64), dtype, device),
    }


def decode_case(
    prompt: int,
    samples: int,
    dtype: torch.dtype,
    device: torch.device,
    heads: tuple[int, int] = (32, 8),
    dim: int = 128,
) -> Case:
    """Decode a group's next token, on a cache like vLLM's. Here "torch" reads the prompt once for each sample."""
    table = group_table(prompt, samples, 5, PAGE_SIZE, device)
    lengths = table.new_full((samples,), prompt + 5)
    planner = DecodePlanner.of(*heads, PAGE_SIZE, device)

    def attend(backend: str, q: Tensor, cache: Tensor) -> Tensor:
        q, (k, v) = q.detach(), cache.detach().chunk(2, dim=-1)
        if backend != "torch":
            return decode_attention(q, k, v, planner.plan(table, lengths, backend), dim**-0.5, backend)
        k, v = (x[table].flatten(1, 2)[:, : prompt + 5].transpose(1, 2) for x in (k, v))
        return ((q.unflatten(1, (heads[1], -1)) @ k.mT * dim**-0.5).softmax(-1) @ v).flatten(1, 2)

    shapes = (samples, heads[0], dim), (int(table.max()) + 1, PAGE_SIZE, heads[1], 2 * dim)
    return Case(attend, [random_tensor(*shape, dtype=dtype, device=device) for shape in shapes])


def _pattern(like: Tensor, phase: int) -> Tensor:
    """Make a gradient that is exact in every dtype, so the same in all, and cheap beside the kernel being timed."""
    columns = torch.arange(like.shape[-1], device=like.device) * 7 % 13
    rows = torch.arange(like.shape[:-1].numel(), device=like.device).reshape(*like.shape[:-1], 1) * 5 % 11
    return ((columns - 6) / 8).to(like.dtype) + ((rows - 5 + phase) / 8).to(like.dtype)
