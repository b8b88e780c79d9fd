"""A decoder layer's attention over a pack, on Transformers' own module."""

from typing import Any

from vlkernels.backends.transformers.fused import project
from vlkernels.backends.transformers.job import DecodeStep, ModelJob
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.backends.transformers.rotary import rotated


def attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Any:
    job = kwargs.get("attention_mask")
    if not isinstance(job, ModelJob | DecodeStep):
        return call.stock(*args, **kwargs)
    module, hidden, backend = call.module, kwargs["hidden_states"], job.settings.backend
    cos, sin = (table.squeeze(0) for table in kwargs["position_embeddings"])

    if live := isinstance(job, ModelJob) and job.live_in(module.layer_idx):
        (q,) = project(live.narrow(hidden.squeeze(0))[None], [module.q_proj], backend)
        k, v = project(hidden, [module.k_proj, module.v_proj], backend)
    else:
        q, k, v = project(hidden, [module.q_proj, module.k_proj, module.v_proj], backend)
    q = q.squeeze(0).unflatten(1, (module.config.num_attention_heads, -1))
    k, v = (x.squeeze(0).unflatten(1, (-1, module.head_dim)) for x in (k, v))
    # With an output gate, each head's query is followed by the gate's logits.
    q, gate = q.split(module.head_dim, dim=2) if q.shape[2] > module.head_dim else (q, None)
    q_cos, q_sin = (live.narrow(cos), live.narrow(sin)) if live else (cos, sin)
    q, k = rotated(q, module.q_norm, q_cos, q_sin, backend), rotated(k, module.k_norm, cos, sin, backend)
    attended = job.attend(q, k, v, module.scaling, module.layer_idx)
    attended = attended if gate is None else attended * gate.sigmoid()
    return project(attended.flatten(1)[None], [module.o_proj], backend)[0], None
