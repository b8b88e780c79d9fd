"""The "flash" back end's library: whichever flash-attn is installed. Its tensors are [batch, length, heads, dim]."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from vlkernels.ops.backend import Triple
from vlkernels.ops.sliced import aligned

# By generation, best first: the module, and the compute capabilities (major) on which it has a backward.
_GENERATIONS = {
    4: ("flash_attn.cute.interface", range(9, 12)),
    3: ("flash_attn_interface", range(8, 10)),
    2: ("flash_attn.flash_attn_interface", range(8, 13)),
}
_PLAIN_V2 = {"dropout_p": 0.0, "window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}


@cache
def installed(capability: int) -> tuple[int, ModuleType] | None:
    for generation, (name, capabilities) in _GENERATIONS.items():
        if capability in capabilities:
            try:
                return generation, importlib.import_module(name)
            except Exception:  # absent, or built for another torch; either way the next one may serve
                continue
    return None


class FlashLibrary:
    def __init__(self, generation: int, module: ModuleType) -> None:
        self._generation, self._module = generation, module

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        dim, (q, k, v) = q.shape[-1], map(_their_layout, (q, k, v))
        if self._generation == 4:
            out, lse, *_ = self._module._flash_attn_fwd(q, k, v, softmax_scale=scale, causal=causal, return_lse=True)
        elif self._generation == 3:
            out, lse, *_ = self._module._flash_attn_forward(q, k, v, softmax_scale=scale, causal=causal)
        else:
            out, lse, *_ = self._module._flash_attn_forward(
                q, k, v, softmax_scale=scale, causal=causal, return_softmax=False, **_PLAIN_V2
            )
        return _our_layout(out, dim), lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Triple:
        dim, (dout, q, k, v, out) = q.shape[-1], map(_their_layout, (dout, q, k, v, out))
        lse = lse.clone(memory_format=torch.contiguous_format)
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        shared = {"dq": dq, "dk": dk, "dv": dv, "softmax_scale": scale}
        shared["deterministic"] = torch.are_deterministic_algorithms_enabled()
        if self._generation == 4:
            self._module._flash_attn_bwd(q, k, v, out, dout, lse, causal=causal, **shared)
        elif self._generation == 3:
            self._module._flash_attn_backward(dout, q, k, v, out, lse, is_causal=causal, **shared)
        else:
            self._module._flash_attn_backward(dout, q, k, v, out, lse, causal=causal, **shared, **_PLAIN_V2)
        return _our_layout(dq, dim), _our_layout(dk, dim), _our_layout(dv, dim)


def _their_layout(tensor: Tensor) -> Tensor:
    return aligned(tensor).transpose(1, 2).detach()


def _our_layout(tensor: Tensor, dim: int) -> Tensor:
    return tensor.transpose(1, 2)[..., :dim]
