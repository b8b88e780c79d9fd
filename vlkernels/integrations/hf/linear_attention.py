"""A decoder layer's gated delta net over a pack, on Transformers' own module."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from vlkernels.integrations.hf.job import DecodeStep, ModelJob
from vlkernels.integrations.hf.replacement import Replacement
from vlkernels.ops.dtypes import sum_dtype
from vlkernels.runtime.recurrence import DeltaInputs


def linear_attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    job: Any = kwargs.get("attention_mask")
    if not isinstance(job, ModelJob | DecodeStep):
        return call.stock(*args, **kwargs)
    module, hidden = call.module, kwargs["hidden_states"]
    wide = sum_dtype(hidden.dtype)
    g = -module.A_log.to(wide).exp() * softplus(module.in_proj_a(hidden).squeeze(0).to(wide) + module.dt_bias)
    beta = module.in_proj_b(hidden).squeeze(0).sigmoid()
    weight = module.conv1d.weight.squeeze(1)
    out = job.recur(DeltaInputs(module.in_proj_qkv(hidden).squeeze(0), g, beta, weight), module.layer_idx)
    gated = module.norm(out.flatten(0, 1), module.in_proj_z(hidden).reshape(-1, module.head_v_dim))
    return module.out_proj(gated.view(1, len(out), -1))
