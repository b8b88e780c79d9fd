"""The decoder over a pack, on the host's own layers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from vlkernels.integrations.hf.job import Job
from vlkernels.integrations.hf.replacement import Replacement
from vlkernels.ops.rotary import rotate
from vlkernels.qwen3_vl.memory import offloading


def decoder_forward(
    call: Replacement, *args: Any, vlk_job: Job | None = None, vlk_features: tuple[Tensor, ...] = (), **kwargs: Any
) -> Any:
    """For a job, the final hidden states of its selected rows, and then each layer's router logits if it wants them."""
    if vlk_job is None:
        return call.stock(*args, **kwargs)
    text, shard = call.module, vlk_job.shard
    hidden = text.embed_tokens(shard.text_ids)
    if vlk_features:
        hidden = shard.embed(hidden, vlk_features[0])
    hidden = hidden[None]
    rotation = text.rotary_emb(hidden, shard.positions[:, None])

    with _recording_routers(text.layers if vlk_job.request.router_logits else ()) as router_logits:
        for level, layer in enumerate(text.layers, start=1):
            # The job goes where the mask would. If the model were unpatched before a checkpointed layer is run
            # again, the stock attention would fail on it rather than give a wrong gradient.
            with offloading(hidden) if call.settings.offload else nullcontext():
                hidden = layer(hidden, attention_mask=vlk_job, position_embeddings=rotation)
            if level < len(vlk_features):
                hidden = shard.add_features(hidden.squeeze(0), vlk_features[level])[None]
    return text.norm(vlk_job.selection.take(hidden.squeeze(0))), *router_logits


def attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Any:
    job = kwargs.get("attention_mask")
    if not isinstance(job, Job):
        return call.stock(*args, **kwargs)
    module, hidden = call.module, call.by_name(args, kwargs)["hidden_states"]
    cos, sin = (table.squeeze(0) for table in kwargs["position_embeddings"])

    def heads(projected: Tensor) -> Tensor:
        return projected.squeeze(0).unflatten(1, (-1, module.head_dim))

    q = rotate(module.q_norm(heads(module.q_proj(hidden))), cos, sin)
    k = rotate(module.k_norm(heads(module.k_proj(hidden))), cos, sin)
    out = job.attend(q, k, heads(module.v_proj(hidden)), module.scaling)
    return module.o_proj(out.flatten(1)[None]), None


@contextmanager
def _recording_routers(layers: Any) -> Iterator[list[Tensor]]:
    recorded: list[Tensor] = []
    routers = [layer.mlp.gate for layer in layers if hasattr(layer.mlp, "gate")]
    hooks = [router.register_forward_hook(lambda _, __, output: recorded.append(output[0])) for router in routers]
    try:
        yield recorded
    finally:
        for hook in hooks:
            hook.remove()
