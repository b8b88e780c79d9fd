"""The decoder over a pack, on the host's own layers."""

from contextlib import nullcontext
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vlkernels.integrations.hf.job import Job, Step
from vlkernels.integrations.hf.replacement import Replacement, is_plain
from vlkernels.integrations.hf.routers import recording_routers
from vlkernels.integrations.hf.wrappers import gathers_per_call
from vlkernels.ops.rotary import norm_rotate
from vlkernels.ops.rotary.naive import rotate
from vlkernels.ops.tiled import tiled
from vlkernels.runtime.recompute import offloading

_MLP_TILE_VALUES = 2**26  # in one of its wide activations: 5,461 tokens of the 8B
# Earlier releases checkpoint around a layer's forward. Later ones do it in the forward that is replaced here.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


def decoder_forward(
    call: Replacement,
    *args: Any,
    vlk_job: Job | Step | None = None,
    vlk_features: tuple[Tensor, ...] = (),
    **kwargs: Any,
) -> Any:
    """For a job, the final hidden states of its selected rows, and then each layer's router logits if it wants them."""
    if vlk_job is None:
        return call.stock(*args, **kwargs)
    if isinstance(vlk_job, Step):
        return (_decode(call.module, vlk_job),)
    text, shard = call.module, vlk_job.shard
    hidden = text.embed_tokens(shard.text_ids[None]).squeeze(0)  # its hooks expect [batch, length, width]
    if vlk_features:
        hidden = shard.embed(hidden, vlk_features[0])
    hidden = hidden[None]
    rotation = text.rotary_emb(hidden, shard.positions[:, None])

    with recording_routers(vlk_job.request.router_logits) as router_logits:
        for level, layer in enumerate(text.layers, start=1):
            vlk_job.remember(layer)
            # The job goes where the mask would. If the model were unpatched before a checkpointed layer is run
            # again, the stock attention would fail on it rather than give a wrong gradient.
            with offloading(hidden) if call.settings.offload else nullcontext():
                hidden = layer(hidden, attention_mask=vlk_job, position_embeddings=rotation)
            if level < len(vlk_features):
                hidden = shard.add_features(hidden.squeeze(0), vlk_features[level])[None]
    return text.norm(vlk_job.selection.take(hidden.squeeze(0))), *router_logits


def _decode(text: Any, step: Step) -> Tensor:
    hidden = text.embed_tokens(step.tokens[None])
    rotation = text.rotary_emb(hidden, torch.full_like(step.tokens, step.position).expand(3, 1, -1))
    for layer in text.layers:
        hidden = layer(hidden, attention_mask=step, position_embeddings=rotation)
    return text.norm(hidden.squeeze(0))


def layer_forward(call: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    job = kwargs.get("attention_mask")
    if not isinstance(job, Job | Step):
        return call.stock(*args, **kwargs)
    layer = call.module

    def run(hidden: Tensor) -> Tensor:
        # Any checkpoint around the layer comes through here again in backward. A compiled graph repeats itself.
        with job.restored(layer) if isinstance(job, Job) and not torch.compiler.is_compiling() else nullcontext():
            hidden = hidden + layer.self_attn(hidden_states=layer.input_layernorm(hidden), **kwargs)[0]
            may_tile = isinstance(job, Job) and job.settings.tile_mlp and not job.request.router_logits
            return _feed_forward(layer, hidden, may_tile)

    if _CHECKPOINTS_IN_FORWARD and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(run, *args)
    return run(*args)


def _feed_forward(layer: Any, hidden: Tensor, may_tile: bool) -> Tensor:
    def run(rows: Tensor) -> Tensor:
        return rows + layer.mlp(layer.post_attention_layernorm(rows))

    config, parts = layer.self_attn.config, (layer.post_attention_layernorm, layer.mlp)
    sparse = hasattr(layer.mlp, "gate")  # then each token is also copied once for each of its experts
    width = config.num_experts_per_tok * config.hidden_size if sparse else config.intermediate_size
    tiles = min(ceil(hidden.shape[1] * width / _MLP_TILE_VALUES), hidden.shape[1])
    if tiles == 1 or not may_tile or any(map(gathers_per_call, parts)):
        return run(hidden)
    trained = list({p: None for part in parts for p in part.parameters() if p.requires_grad})
    if any(parameter._backward_hooks for parameter in trained):  # they would be run on every tile's gradient too
        return run(hidden)
    return tiled(run, hidden, trained, tiles, parts)


def attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Any:
    job = kwargs.get("attention_mask")
    if not isinstance(job, Job | Step):
        return call.stock(*args, **kwargs)
    module, hidden = call.module, kwargs["hidden_states"]
    cos, sin = (table.squeeze(0) for table in kwargs["position_embeddings"])

    def heads(projection: nn.Module) -> Tensor:
        return projection(hidden).squeeze(0).unflatten(1, (-1, module.head_dim))

    def rotated(x: Tensor, norm: Any) -> Tensor:
        if is_plain(norm, "TextRMSNorm"):
            return norm_rotate(x, norm.weight, norm.variance_epsilon, cos, sin, job.settings.backend)
        return rotate(norm(x), cos, sin)

    q, k = rotated(heads(module.q_proj), module.q_norm), rotated(heads(module.k_proj), module.k_norm)
    attended = job.attend(q, k, heads(module.v_proj), module.scaling, module.layer_idx)
    return module.o_proj(attended.flatten(1)[None]), None
