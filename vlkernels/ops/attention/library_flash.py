"""The "flash" back end's library: whichever flash-attn is installed. Its tensors are [batch, length, heads, dim]."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vlkernels.ops.attention.backend import Triple
from vlkernels.ops.attention.sliced import aligned

# By generation, best first: the module, its two functions, and the compute capabilities (major) with a backward.
GENERATIONS = {
    4: ("flash_attn.cute.interface", "_flash_attn_fwd", "_flash_attn_bwd", range(9, 12)),
    3: ("flash_attn_interface", "_flash_attn_forward", "_flash_attn_backward", range(8, 10)),
    2: ("flash_attn.flash_attn_interface", "_flash_attn_forward", "_flash_attn_backward", range(8, 13)),
}
_PLAIN_V2 = {"dropout_p": 0.0, "window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}


@dataclass(frozen=True)
class FlashLibrary:
    generation: int
    run_forward: Callable[..., Any]
    run_backward: Callable[..., Any]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.run_forward(*map(_their_layout, (q, k, v)), **self._forward_keywords(causal, scale))
        return _our_layout(out, q.shape[-1]), lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Triple:
        dim, (dout, q, k, v, out) = q.shape[-1], map(_their_layout, (dout, q, k, v, out))
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        self.run_backward(
            *((q, k, v, out, dout) if self.generation == 4 else (dout, q, k, v, out)),
            lse.clone(memory_format=torch.contiguous_format),
            **self._backward_keywords(dq, dk, dv, causal, scale),
        )
        return _our_layout(dq, dim), _our_layout(dk, dim), _our_layout(dv, dim)

    def takes(self, dim: int, capability: int) -> bool:
        """Whether it has both directions at this head size. The third's widest kernel cannot be deterministic."""
        if self.generation == 4 and capability != 9:
            return dim <= 128 or dim == 256
        return not (self.generation == 3 and dim > 192 and torch.are_deterministic_algorithms_enabled())

    def takes_our_calls(self) -> bool:
        """flash-attn 2.8 ships early forms of generations 3 and 4, with other arguments."""
        try:
            _signature(self.run_forward).bind(*[None] * 3, **self._forward_keywords(True, 1.0))
            _signature(self.run_backward).bind(*[None] * 6, **self._backward_keywords(None, None, None, True, 1.0))
        except TypeError:
            return False
        return True

    def _forward_keywords(self, causal: bool, scale: float) -> dict[str, Any]:
        own: dict[int, dict[str, Any]] = {4: {"return_lse": True}, 3: {}, 2: {"return_softmax": False, **_PLAIN_V2}}
        return {"softmax_scale": scale, "causal": causal, **own[self.generation]}

    def _backward_keywords(self, dq: Any, dk: Any, dv: Any, causal: bool, scale: float) -> dict[str, Any]:
        shared = {"dq": dq, "dk": dk, "dv": dv, "softmax_scale": scale}
        shared["deterministic"] = torch.are_deterministic_algorithms_enabled()
        shared["is_causal" if self.generation == 3 else "causal"] = causal
        return shared | (_PLAIN_V2 if self.generation == 2 else {})


@cache
def installed(capability: int) -> list[FlashLibrary]:
    """Every generation that can be called, best first."""
    found = []
    for generation, (name, forward, backward, capabilities) in GENERATIONS.items():
        if capability in capabilities:
            try:
                module = importlib.import_module(name)
                found.append(FlashLibrary(generation, getattr(module, forward), getattr(module, backward)))
            except Exception:  # absent, or built for another torch; either way the next one may serve
                continue
    return [library for library in found if library.takes_our_calls()]


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(getattr(function, "_init_fn", function))  # a custom op hides its function's


def _their_layout(tensor: Tensor) -> Tensor:
    return aligned(tensor).transpose(1, 2).detach()


def _our_layout(tensor: Tensor, dim: int) -> Tensor:
    return tensor.transpose(1, 2)[..., :dim]
