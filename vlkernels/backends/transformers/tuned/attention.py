"""A decoder layer's attention over a pack, on the weights of Transformers' own module."""

from typing import Any

from torch import Tensor

from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.backends.transformers.tuned.fused import norm_and_rotate, project


def attention_forward(
    call: Replacement, *args: object, vlk_job: ModelJob | DecodeStep | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Take [1, tokens, width] to [1, queries, width]. The last layer of a pack may have fewer queries than tokens."""
    if vlk_job is None:
        return call.stock(*args, **kwargs)
    job, module, hidden = vlk_job, call.module, kwargs["hidden_states"]
    backend, dim = job.settings.backend, module.head_dim
    cos, sin = (table.squeeze(0) for table in kwargs["position_embeddings"])  # [tokens, rotated channels]

    needed = job.needed_in(module.layer_idx) if isinstance(job, ModelJob) else None
    if needed is None:
        q, k, v = project(hidden, [module.q_proj, module.k_proj, module.v_proj], backend)
        q_cos, q_sin = cos, sin
    else:
        (q,) = project(needed.narrow(hidden.squeeze(0))[None], [module.q_proj], backend)
        k, v = project(hidden, [module.k_proj, module.v_proj], backend)
        q_cos, q_sin = needed.narrow(cos), needed.narrow(sin)

    q = q.squeeze(0).unflatten(1, (job.architecture.heads, -1))  # [queries, heads, dim], or 2 * dim with the gate
    k = k.squeeze(0).unflatten(1, (-1, dim))  # [tokens, kv_heads, dim]
    v = v.squeeze(0).unflatten(1, (-1, dim))
    gate = None
    if job.architecture.has_output_gate:
        q, gate = q.split(dim, dim=2)
    q_norm, k_norm = (module.q_norm, module.k_norm) if job.architecture.has_qk_norm else (None, None)
    q = norm_and_rotate(q, q_norm, q_cos, q_sin, backend)
    k = norm_and_rotate(k, k_norm, cos, sin, backend)

    attended = job.attend(q, k, v, module.scaling, module.layer_idx)  # [queries, heads, dim]
    if gate is not None:
        attended = attended * gate.sigmoid()
    return project(attended.flatten(1)[None], [module.o_proj], backend)[0], None
