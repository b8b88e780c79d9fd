"""The decoder over a pack, on Transformers' own layers."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vlkernels.integrations.hf.attention import attention_forward as attention_forward  # pickles name it here
from vlkernels.integrations.hf.job import DecodeStep, ModelJob
from vlkernels.integrations.hf.releases import CHECKPOINTS_IN_FORWARD
from vlkernels.integrations.hf.replacement import Replacement
from vlkernels.integrations.hf.routers import recording_routers
from vlkernels.integrations.hf.wrappers import gathers_per_call
from vlkernels.ops.tiled import tiled
from vlkernels.rules import mlp_tiles
from vlkernels.runtime.recompute import offloading


def decoder_forward(
    call: Replacement,
    *args: Any,
    vlk_job: ModelJob | DecodeStep | None = None,
    vlk_features: tuple[Tensor, ...] = (),
    **kwargs: Any,
) -> Any:
    return call.stock(*args, **kwargs) if vlk_job is None else run_decoder(call.module, vlk_job, vlk_features)


def run_decoder(decoder: Any, job: ModelJob | DecodeStep, features: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The final hidden states of the job's selected rows, and then each layer's router logits if it wants them."""
    if isinstance(job, DecodeStep):
        return (_decode(decoder, job),)
    hidden = job.embed(lambda ids: decoder.embed_tokens(ids).squeeze(0), features)[None]
    rotation = _rotation(decoder, hidden, job.positions)

    with recording_routers(job.request.router_logits) as router_logits:
        for level, layer in enumerate(decoder.layers, start=1):
            job.remember(mixer_of(layer).layer_idx, layer)
            # The job goes where the mask would. If the model were unpatched before a checkpointed layer is run
            # again, the stock attention would fail on it rather than give a wrong gradient.
            with offloading(hidden) if job.settings.offload else nullcontext():
                hidden = layer(hidden, attention_mask=job, position_embeddings=rotation)
            if level < len(features):
                hidden = job.add_deepstack(hidden.squeeze(0), features[level])[None]
    return decoder.norm(job.select(hidden.squeeze(0))), *router_logits


def _decode(decoder: Any, step: DecodeStep) -> Tensor:
    hidden = decoder.embed_tokens(step.tokens[None])
    rotation = _rotation(decoder, hidden, step.positions)
    for layer in decoder.layers:
        hidden = layer(hidden, attention_mask=step, position_embeddings=rotation)
    return decoder.norm(hidden.squeeze(0))


def _rotation(decoder: Any, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Transformers takes positions as [batch, length], or with M-RoPE as [3, batch, length]."""
    return decoder.rotary_emb(hidden, positions[:, None].squeeze(0))


def layer_forward(call: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    job = kwargs.get("attention_mask")
    if not isinstance(job, ModelJob | DecodeStep):
        return call.stock(*args, **kwargs)
    layer, index = call.module, mixer_of(call.module).layer_idx

    def run(hidden: Tensor) -> Tensor:
        # Any checkpoint around the layer comes through here again in backward. A compiled graph repeats itself.
        with job.restored(index) if isinstance(job, ModelJob) and not torch.compiler.is_compiling() else nullcontext():
            hidden = hidden + _mix(layer, layer.input_layernorm(hidden), kwargs)
            may_tile = isinstance(job, ModelJob) and job.settings.tile_mlp and not job.request.router_logits
            return _feed_forward(layer, hidden, job.parts.config, may_tile)

    if CHECKPOINTS_IN_FORWARD and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(run, *args)
    return run(*args)


def mixer_of(layer: Any) -> Any:
    """The module through which a layer's tokens see one another."""
    return layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn


def _mix(layer: Any, normed: Tensor, kwargs: dict[str, Any]) -> Tensor:
    if hasattr(layer, "linear_attn"):
        return layer.linear_attn(hidden_states=normed, attention_mask=kwargs["attention_mask"])
    return layer.self_attn(hidden_states=normed, **kwargs)[0]


def _feed_forward(layer: Any, hidden: Tensor, config: Any, may_tile: bool) -> Tensor:
    def run(rows: Tensor) -> Tensor:
        return rows + layer.mlp(layer.post_attention_layernorm(rows))

    parts = layer.post_attention_layernorm, layer.mlp
    sparse = hasattr(layer.mlp, "gate")  # then each token is also copied once for each of its experts
    width = config.num_experts_per_tok * config.hidden_size if sparse else config.intermediate_size
    tiles = mlp_tiles(hidden.shape[1], width)
    if tiles == 1 or not may_tile or any(map(gathers_per_call, parts)):
        return run(hidden)
    trained = list({p: None for part in parts for p in part.parameters() if p.requires_grad})
    if any(parameter._backward_hooks for parameter in trained):  # they would be run on every tile's gradient too
        return run(hidden)
    return tiled(run, hidden, trained, tiles, parts)
