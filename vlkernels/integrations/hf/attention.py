"""A decoder layer's attention over a pack, on Transformers' own module."""

from typing import Any

from torch import Tensor, nn

from vlkernels.integrations.hf.job import DecodeStep, ModelJob
from vlkernels.integrations.hf.replacement import Replacement
from vlkernels.integrations.hf.rotary import rotated


def attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Any:
    job = kwargs.get("attention_mask")
    if not isinstance(job, ModelJob | DecodeStep):
        return call.stock(*args, **kwargs)
    module, hidden, backend = call.module, kwargs["hidden_states"], job.settings.backend
    cos, sin = (table.squeeze(0) for table in kwargs["position_embeddings"])

    def heads(projection: nn.Module, count: int = -1, dim: int = module.head_dim) -> Tensor:
        return projection(hidden).squeeze(0).unflatten(1, (count, dim))

    q = heads(module.q_proj, module.config.num_attention_heads, -1)
    # With an output gate, each head's query is followed by the gate's logits.
    q, gate = q.split(module.head_dim, dim=2) if q.shape[2] > module.head_dim else (q, None)
    q, k = rotated(q, module.q_norm, cos, sin, backend), rotated(heads(module.k_proj), module.k_norm, cos, sin, backend)
    attended = job.attend(q, k, heads(module.v_proj), module.scaling, module.layer_idx)
    attended = attended if gate is None else attended * gate.sigmoid()
    return module.o_proj(attended.flatten(1)[None]), None
