"""A decoder layer's gated delta net over a pack, on Transformers' own module."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from vlkernels.backends.transformers.fused import project
from vlkernels.backends.transformers.job import DecodeStep, ModelJob
from vlkernels.backends.transformers.overrides import is_plain
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.dtypes import sum_dtype
from vlkernels.ops.rms_norm import rms_norm
from vlkernels.ops.swiglu import swiglu
from vlkernels.runtime.recurrence import DeltaInputs


def linear_attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    job: Any = kwargs.get("attention_mask")
    if not isinstance(job, ModelJob | DecodeStep):
        return call.stock(*args, **kwargs)
    module, hidden = call.module, kwargs["hidden_states"]
    wide, backend = sum_dtype(hidden.dtype), job.settings.backend
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b
    qkv, z, a, b = (x.squeeze(0) for x in project(hidden, projections, backend))
    g = -module.A_log.to(wide).exp() * softplus(a.to(wide) + module.dt_bias)
    out = job.recur(DeltaInputs(qkv, g, b.sigmoid(), module.conv1d.weight.squeeze(1)), module.layer_idx)
    gated = _gated_norm(module.norm, out.flatten(0, 1), z.reshape(-1, module.head_v_dim), backend)
    return project(gated.view(1, len(out), -1), [module.out_proj], backend)[0]


def _gated_norm(norm: Any, x: Tensor, gate: Tensor, backend: str) -> Tensor:
    """The stock module keeps several fp32 copies of its input for backward."""
    if is_plain(norm, "RMSNormGated") and uses_kernel("rms_norm", backend, x):
        return swiglu(gate, rms_norm(x, norm.weight, norm.variance_epsilon, backend), backend)
    return norm(x, gate)
