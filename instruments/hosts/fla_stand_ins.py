"""Stand-ins for flash-linear-attention, without which Megatron and slime build no gated delta net.

They follow the definitions token by token, and share no code with the package's own recurrence.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def _sequences(x, cu_seqlens):
    return [slice(*bounds) for bounds in pairwise([0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())]


def l2norm(x, dim=-1, eps=1e-6):
    return x * torch.rsqrt(x.square().sum(dim, keepdim=True) + eps)


def causal_conv1d(x, weight, bias=None, activation="silu", cu_seqlens=None, **_):
    """`x` is [batch, tokens, channels], and `weight` [channels, kernel]."""
    assert activation in ("silu", "swish")
    padded = (F.pad(x[:, part].mT, (weight.shape[1] - 1, 0)) for part in _sequences(x, cu_seqlens))
    return F.silu(torch.cat([F.conv1d(part, weight[:, None], bias, groups=len(weight)).mT for part in padded], 1)), None


def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None, **_):
    """`q`, `k` and `v` are [batch, tokens, heads, dim]."""
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    outputs = []
    for part in _sequences(q, cu_seqlens):
        state = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3])
        for query, key, value, decay, rate in zip(*(x[:, part].unbind(1) for x in (q, k, v, g, beta)), strict=True):
            state = state * decay.exp()[..., None, None]
            error = value - (key[..., None] * state).sum(-2)
            state = state + key[..., None] * (rate[..., None] * error)[..., None, :]
            outputs.append((query[..., None] * state).sum(-2) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), None


class ShortConvolution(nn.Conv1d):
    def __init__(self, hidden_size, kernel_size, bias):
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, bias=bias)

    def forward(self, x, cu_seqlens=None):
        return causal_conv1d(x, self.weight.squeeze(1), self.bias, cu_seqlens=cu_seqlens)


class FusedRMSNormGated(nn.Module):
    def __init__(self, hidden_size, eps, activation, device, dtype):
        super().__init__()
        assert activation in ("silu", "swish")
        self.eps, self.weight = eps, nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def forward(self, x, gate):
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps) * F.silu(gate)


def install():
    """Call this before the model is built. Modules that have already looked for the library get the stand-ins too."""
    for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):  # first, so that the reference keeps its own PyTorch code
        import_module(f"transformers.models.{name}.modeling_{name}")
    parts = (l2norm, causal_conv1d, chunk_gated_delta_rule, ShortConvolution, FusedRMSNormGated)
    names = {part.__name__: part for part in parts}
    for name in ("", ".modules", ".modules.convolution", ".modules.l2norm", ".ops", ".ops.gated_delta_rule"):
        module = sys.modules[f"fla{name}"] = module_from_spec(ModuleSpec(f"fla{name}", None, is_package=True))
        vars(module).update(names)
    users = ("megatron.core.ssm.gated_delta_net", "mcore_bridge.model.modules.gated_delta_net", "slime_plugins.models")
    for name, module in list(sys.modules.items()):
        if name.startswith(users):
            vars(module).update(names, HAVE_FLA=True)
