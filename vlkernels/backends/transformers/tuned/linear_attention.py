"""A decoder layer's gated delta net over a pack, on the weights of Transformers' own module."""

from torch import Tensor

from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.backends.transformers.tuned.fused import project
from vlkernels.frameworks.transformers_overrides import is_plain
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.rms_norm import rms_norm
from vlkernels.ops.swiglu import swiglu
from vlkernels.runtime.recurrence import delta_inputs


def linear_attention_forward(
    call: Replacement, *args: object, vlk_job: ModelJob | DecodeStep | None = None, **kwargs: Tensor
) -> Tensor:
    """Take [1, tokens, width] to the same shape."""
    if vlk_job is None:
        return call.stock(*args, **kwargs)
    module, hidden, backend = call.module, kwargs["hidden_states"], vlk_job.settings.backend
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b
    qkv, gate, a, b = (x.squeeze(0) for x in project(hidden, projections, backend))
    inputs = delta_inputs(module, qkv, a, b)
    out = vlk_job.recur(inputs, module.layer_idx).flatten(0, 1)  # [tokens * value heads, value dim]

    norm, gate = module.norm, gate.reshape(-1, module.head_v_dim)
    if is_plain(norm, "RMSNormGated") and uses_kernel("rms_norm", backend, out):
        gated = swiglu(gate, rms_norm(out, norm.weight, norm.variance_epsilon, backend), backend)
    else:
        gated = norm(out, gate)  # it keeps several fp32 copies of its input for backward
    return project(gated.view(1, len(qkv), -1), [module.out_proj], backend)[0]
