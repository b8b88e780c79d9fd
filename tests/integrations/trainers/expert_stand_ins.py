"""What NeMo-RL's checkpoints and ModelOpt need of Transformer Engine, beyond `instruments.hosts.engine_stand_ins`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from megatron.core import mpu
from megatron.core.inference import communication_utils
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import nn
from torch.nn.functional import linear

from instruments.hosts.engine_stand_ins import Attention, GroupedLinear, Norm


class _GroupedLinear:
    """The function that ModelOpt replaces, to quantise its input and weights."""

    @staticmethod
    def forward(ctx, inp, counts, *weights_and_biases):
        parts = inp.split([int(count) for count in counts])
        return torch.cat([linear(part, weight) for part, weight in zip(parts, weights_and_biases, strict=False)])

    @staticmethod
    def apply(*args, run=forward):
        return run(None, *args)


def _forward(self, x, counts):
    args = x, counts, *(getattr(self, f"weight{expert}") for expert in range(self.num_gemms)), *[None] * self.num_gemms
    return _GroupedLinear.apply(*args) if torch.is_grad_enabled() else _GroupedLinear.forward(None, *args), None


def _sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
    """Each weight, and the module's extra state, go under their expert's number among those of all ranks."""
    first = mpu.get_expert_model_parallel_rank() * self.num_gemms
    total, state = mpu.get_expert_model_parallel_world_size() * self.num_gemms, {}
    for expert in range(self.num_gemms):
        if (metadata or {}).get("singleton_local_shards"):
            key, offsets = f"{first + expert}.{prefix}", sharded_offsets
        else:
            key, offsets = prefix, (*sharded_offsets, (len(sharded_offsets), first + expert, total))
        own = {"weight": getattr(self, f"weight{expert}"), "_extra_state": self.get_extra_state()}
        sharded = make_sharded_tensors_for_checkpoint(own, key, {}, offsets)
        state[f"{prefix}weight{expert}"] = sharded[f"{key}weight"]
        state[f"{prefix}_extra_state{expert or ''}"] = sharded[f"{key}_extra_state"]
    for value in state.values():
        value.replica_id = 0, 0, mpu.get_expert_data_parallel_rank()
    return state


def _nvfp4(inputs, block_size, amax, *_):
    """ModelOpt's own PyTorch code for NVFP4, in the place of its kernel."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, upper_scale = NVFP4QTensor.quantize(inputs, block_size, weights_scaling_factor_2=amax / (6 * 448))
    return packed.dequantize(inputs.dtype, scale=scale, double_scale=upper_scale, block_sizes={-1: block_size})


def install():
    """Call it before ModelOpt is imported."""
    GroupedLinear.forward, GroupedLinear.sharded_state_dict = _forward, _sharded_state_dict
    GroupedLinear.get_extra_state, GroupedLinear.set_extra_state = lambda _: None, lambda *_: None
    for kind in ("Linear", "LayerNormLinear"):
        setattr(sys.modules["transformer_engine.pytorch"], kind, type(kind, (nn.Module,), {}))
    contents = {
        "module": {},
        "module.grouped_linear": {
            "GroupedLinear": type("GroupedLinear", (nn.Module,), {}),
            "_GroupedLinear": _GroupedLinear,
        },
        "module.layernorm_linear": {"_LayerNormLinear": None},
        "module.linear": {"_Linear": None},
    }
    for path, names in contents.items():
        name = f"transformer_engine.pytorch.{path}"
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(names, __spec__=ModuleSpec(name, None))
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)

    from megatron.core.post_training.modelopt.gpt import model_specs
    from modelopt.torch.quantization import tensor_quant

    communication_utils._is_cuda = lambda _: None  # calibration sends its result through the pipeline
    model_specs.Norm, model_specs.TEDotProductAttention = Norm, Attention
    tensor_quant.dynamic_block_quantize_op = _nvfp4
