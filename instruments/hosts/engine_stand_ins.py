"""Stand-ins for Transformer Engine, which cannot be imported without a GPU. They use Megatron's own parallel layers.

Megatron's real spec provider picks among them, so the specs have the shape that they have on a GPU.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import nn

from vlkernels.runtime import tower_code


class Norm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, config.layernorm_zero_centered_gamma
        self.weight, self.bias = _norm_parameters(config, hidden_size)

    def forward(self, x):
        return _normalise(x, self.weight, self.bias, self.eps, self.zero_centered_gamma)


def _norm_parameters(config, width):
    def parameter(value):
        made = nn.Parameter(torch.full((width,), value, dtype=config.params_dtype, device=torch.cuda.current_device()))
        made.sequence_parallel = config.sequence_parallel
        return made

    scale = parameter(0.0 if config.layernorm_zero_centered_gamma else 1.0)
    return scale, parameter(0.0) if config.normalization == "LayerNorm" else None


def _normalise(x, weight, bias, eps, zero_centered):
    weight = weight + 1 if zero_centered else weight
    if bias is not None:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    return _RMSNorm.apply(x, weight, eps)


class _RMSNorm(torch.autograd.Function):
    """Keeps only its input, as a fused kernel does."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
        unit, weighted = x * scale, grad * weight
        dweight = (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale, dweight, None


class _Stateful(nn.Module):
    """Transformer Engine's modules put their FP8 scales in checkpoints."""

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        split = {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}}.get(getattr(self, "parallel_mode", None))
        return make_sharded_tensors_for_checkpoint(self.state_dict(keep_vars=True), prefix, split, sharded_offsets)


class Linear(_Stateful):
    """Not parallel. Its subclasses are, and only take its place in the class tree."""

    use_bias, tp_size = False, None  # read when it is printed

    def __init__(self, input_size, output_size, *, config, bias, parallel_mode, **_):
        super().__init__()
        assert not bias
        self.config, self.parallel_mode = config, parallel_mode
        self.in_features, self.out_features = input_size, output_size
        self.weight = _weight(output_size, input_size, config)

    def forward(self, x):
        return F.linear(x, self.weight), None


def _weight(rows, columns, config):
    return nn.Parameter(torch.zeros(rows, columns, dtype=config.params_dtype, device=torch.cuda.current_device()))


def _as_parallel(layer, mode, kind, *sizes, name=None, **options):
    """Build `layer` as Megatron's `kind` builds itself, and keep that class's forward for it."""
    inner = kind(*sizes, **options)
    vars(layer).update(vars(inner))
    del layer.input_size, layer.output_size  # PEFT would take these for the shard's
    layer.parallel_mode = mode
    layer.out_features, layer.in_features = inner.weight.shape
    layer.__dict__["_parallel"] = inner
    layer.fuse_wgrad_accumulation = vars(layer).pop("gradient_accumulation_fusion")


def _run_parallel(layer, x):
    layer._parallel._parameters = layer._parameters
    layer._parallel.gradient_accumulation_fusion = layer.fuse_wgrad_accumulation
    return layer._parallel.forward(x)


class ColumnLinear(Linear):
    def __init__(self, input_size, output_size, **options):
        _as_parallel(self, "column", tensor_parallel.ColumnParallelLinear, input_size, output_size, **options)

    forward = _run_parallel


class RowLinear(Linear):
    def __init__(self, input_size, output_size, **options):
        _as_parallel(self, "row", tensor_parallel.RowParallelLinear, input_size, output_size, **options)

    forward = _run_parallel


class NormLinear(_Stateful):
    return_layernorm_output = False

    def __init__(self, input_size, output_size, **options):
        _as_parallel(self, "column", tensor_parallel.ColumnParallelLinear, input_size, output_size, **options)
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(self.config, input_size)

    def forward(self, x):
        eps, zero_centered = self.config.layernorm_epsilon, self.config.layernorm_zero_centered_gamma
        x = _normalise(x, self.layer_norm_weight, self.layer_norm_bias, eps, zero_centered)
        out, bias = _run_parallel(self, x)
        return (out, x) if self.return_layernorm_output else out, bias


class GroupedLinear(nn.Module):
    """Experts that are not split over tensor-parallel ranks."""

    def __init__(self, num_gemms, input_size, output_size, *, config, **_):
        super().__init__()
        assert config.expert_tensor_parallel_size == 1
        self.config, self.num_gemms, self.use_bias = config, num_gemms, False
        self.in_features, self.out_features, self.parallel_mode = input_size, output_size, None
        for expert in range(num_gemms):
            weight = _weight(output_size, input_size, config)
            weight.allreduce = config.expert_model_parallel_size == 1 and config.tensor_model_parallel_size == 1
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, x, counts):
        parts = x.split([int(count) for count in counts])
        return torch.cat([F.linear(part, getattr(self, f"weight{i}")) for i, part in enumerate(parts)]), None


class ColumnGroupedLinear(GroupedLinear):
    pass


class RowGroupedLinear(GroupedLinear):
    pass


class Attention(_Stateful):
    """PyTorch's flash kernel on each sequence. It has no context parallelism."""

    def __init__(self, config, attn_mask_type, softmax_scale=None, **_):
        super().__init__()
        self.config, self.scale, self.causal = config, softmax_scale, "causal" in attn_mask_type.name

    def forward(self, q, k, v, attention_mask, attn_mask_type=None, attention_bias=None, packed_seq_params=None):
        assert self.config.context_parallel_size == 1
        if packed_seq_params is None:
            return self._attend(q, k, v)
        bounds = pairwise(packed_seq_params.cu_seqlens_q.tolist())
        return torch.cat([self._attend(*(x[a:b, None] for x in (q, k, v)))[:, 0] for a, b in bounds])

    def _attend(self, *inputs):
        inputs = [x.permute(1, 2, 0, 3) for x in inputs]
        if inputs[0].is_meta:
            out = torch.ops.aten._scaled_dot_product_flash_attention(*inputs, is_causal=self.causal)[0]
        else:
            out = F.scaled_dot_product_attention(*inputs, is_causal=self.causal, scale=self.scale, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(2)


_CLASSES = {
    "TENorm": Norm,
    "TELinear": Linear,
    "TEColumnParallelLinear": ColumnLinear,
    "TERowParallelLinear": RowLinear,
    "TELayerNormColumnParallelLinear": NormLinear,
    "TEGroupedLinear": GroupedLinear,
    "TEColumnParallelGroupedLinear": ColumnGroupedLinear,
    "TERowParallelGroupedLinear": RowGroupedLinear,
    "TEDotProductAttention": Attention,
}


def install_apex():
    """Apex's one kernel that Megatron's layers use, which adds a weight's gradient straight to DDP's buffer."""
    sys.modules["apex"] = MagicMock(__spec__=ModuleSpec("apex", None))
    tensor_parallel.layers._grad_accum_fusion_available = True
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda x, grad, total: total.addmm_(grad.T, x)
    )


def install():
    tower_code.LIBRARIES.add("instruments")  # as Transformer Engine is, so that a frozen tower's features are kept
    for name, kind in _CLASSES.items():
        kind.__name__ = name  # Megatron-Bridge tells how a weight is sharded by it
    extension = importlib.import_module("megatron.core.extensions.transformer_engine")
    provider = importlib.import_module("megatron.core.extensions.transformer_engine_spec_provider")
    specs = importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    vit_specs = importlib.import_module("megatron.core.models.vision.vit_layer_specs")
    block = importlib.import_module("megatron.core.transformer.transformer_block")
    for module in (extension, provider, vit_specs):
        vars(module).update(_CLASSES)
    provider.is_te_min_version = lambda *_, **__: True
    provider.require = lambda *_, **__: None
    vars(specs).update(HAVE_TE=True, TESpecProvider=provider.TESpecProvider, TENorm=Norm)
    block.LayerNormImpl = Norm
    variants = importlib.import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")
    vars(variants).update(HAVE_TE=True, TESpecProvider=provider.TESpecProvider)
    if hybrid := sys.modules.get("megatron.core.models.hybrid.hybrid_block"):  # its final norm is a field's default
        stock, hybrid.TENorm, init = hybrid.TENorm, Norm, hybrid.HybridStackSubmodules.__init__
        init.__defaults__ = tuple(Norm if value is stock else value for value in init.__defaults__)

    # The frameworks import these, and use nothing of them without FP8.
    for name in ("", ".pytorch", ".pytorch.attention", ".pytorch.tensor", ".pytorch.tensor.float8_tensor"):
        name = f"transformer_engine{name}"
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __version__="2.21.0")
    package = sys.modules["transformer_engine"].pytorch = sys.modules["transformer_engine.pytorch"]
    for name in ("Float8BlockwiseQTensor", "LayerNormLinear", "LayerNormMLP", "Linear"):
        setattr(package, name, type(name, (), {}))
