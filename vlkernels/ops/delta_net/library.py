"""flash-linear-attention's kernels for the gated delta net, and their check on first use.

They are called by their public functions, with their own backward. So the check runs in sight of autograd, and hides
itself from checkpoints and dispatch modes.
"""

import importlib.metadata
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from vlkernels.layout.spans import offsets_of
from vlkernels.layout.transfers import has_values, to_device
from vlkernels.ops import checks, choice
from vlkernels.ops.delta_net import naive
from vlkernels.ops.dtypes import dtype_name

_EXAMPLE_LENGTHS = (naive.CHUNK + 6, 1, 2, 19)  # more than a chunk, and less than the convolution


def convolve(x: Tensor, weight: Tensor, history: Tensor, lengths: Sequence[int]) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    past = torch.nn.functional.pad(history.mT, (1, 0)).contiguous()  # a whole window, whose oldest row is never read
    options = _bounds(tuple(lengths), x.device, torch.is_inference_mode_enabled())
    return causal_conv1d(x[None], weight, initial_state=past, activation="silu", **options)[0].squeeze(0)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        *(x[None] for x in (q, k, v, g, beta)),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **_bounds(tuple(lengths), q.device, torch.is_inference_mode_enabled()),
    )
    return out.squeeze(0), final


@lru_cache(maxsize=16)
def _bounds(lengths: tuple[int, ...], device: torch.device, inference: bool) -> dict[str, Tensor]:
    """The library caches its tables by these tensors' identity. One made in inference mode cannot serve training."""
    offsets = offsets_of(np.array(lengths))
    return {"cu_seqlens": to_device(offsets, device), "cu_seqlens_cpu": to_device(offsets, "cpu")}


@cache
def _release() -> str | None:
    if importlib.util.find_spec("fla") is None:
        return None
    return "+".join(map(importlib.metadata.version, importlib.metadata.packages_distributions().get("fla", ())))


@dataclass(frozen=True)
class _Function:
    name: str
    kernel: Callable[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., Sequence[Tensor]]
    example: Callable[..., list[Tensor]]  # of a maker of random tensors, and a call's tensors

    def serves(self, inputs: Sequence[Tensor], lengths: Sequence[int], backend: str) -> bool:
        """Only in 16 bits: it would multiply fp32 as TF32."""
        like = inputs[0]
        is_sound = backend != "torch" and choice.on_gpu(like) and like.element_size() == 2 and has_values(like)
        if is_sound and _release() is None:
            warnings.warn(
                "vlkernels: the recurrent layers run on plain PyTorch, which is slower; "
                "run pip install 'vlkernels[fla]' for flash-linear-attention's kernels",
                stacklevel=1,
            )
            is_sound = False
        if is_sound:
            layouts = ", ".join(f"{dtype_name(x.dtype)} {list(x.shape[1:])}" for x in inputs)
            trains = torch.is_grad_enabled()
            variant = f"{'backward' if trains else 'forward'}, {dtype_name(like.dtype)}; {layouts}; {_release()}"
            measure = partial(self.error_ratio, inputs, lengths, trains)
            with _disable_current_modes():
                is_sound = checks.passes(f"fla/{self.name}", variant, like, measure)
        choice.served[self.name].add("fla" if is_sound else "torch")
        return is_sound

    def error_ratio(self, inputs: Sequence[Tensor], lengths: Sequence[int], trains: bool) -> float:
        """Of the results and, if it trains, every gradient."""
        generator, device = np.random.default_rng(0), inputs[0].device

        def random(like: Tensor, rows: int) -> Tensor:
            values = generator.standard_normal((rows, *like.shape[1:]), dtype=np.float32)
            return to_device(values, device).to(like.dtype)

        def kernel(tensors: Sequence[Tensor], lengths: Sequence[int], douts: Sequence[Tensor] = ()) -> list[Tensor]:
            leaves = [x.detach().requires_grad_(trains) for x in tensors]
            with torch.set_grad_enabled(trains), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
                results = _listed(self.kernel(*leaves, lengths))
                return [*results, *(torch.autograd.grad(results, leaves, douts or results) if trains else ())]

        def plain(dtype: torch.dtype) -> list[Tensor]:
            tensors = [x.to(dtype) for x in small]
            gradients = self.backward(*(x.to(dtype) for x in douts), *tensors, _EXAMPLE_LENGTHS) if trains else ()
            return [*_listed(self.forward(*tensors, _EXAMPLE_LENGTHS)), *gradients]

        kernel(inputs, lengths)  # its kernels are tuned on their first call, which so has the real length
        small = self.example(random, *inputs)
        douts = [random(result, len(result)) for result in _listed(self.forward(*small, _EXAMPLE_LENGTHS))]
        return checks.error_ratio(kernel(small, _EXAMPLE_LENGTHS, douts), plain(inputs[0].dtype), plain(torch.float64))


def _listed(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _convolution_example(random: Callable[..., Tensor], x: Tensor, weight: Tensor, history: Tensor) -> list[Tensor]:
    return [random(x, sum(_EXAMPLE_LENGTHS)), random(weight, len(weight)) / 2, random(history, len(_EXAMPLE_LENGTHS))]


def _rule_example(random: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The decay is slow, so that a state outlasts its chunk."""
    q, k, v, g, beta = (random(x, sum(_EXAMPLE_LENGTHS)) for x in inputs[:5])
    return [q, k, v, -g.abs() / 50, beta.sigmoid(), random(inputs[5], len(_EXAMPLE_LENGTHS))]


CONVOLUTION = _Function("convolution", convolve, naive.convolve, naive.convolve_backward, _convolution_example)
RULE = _Function("delta_rule", delta_rule, naive.delta_rule, naive.delta_rule_backward, _rule_example)
