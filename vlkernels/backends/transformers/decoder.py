"""The decoder over a pack, on Transformers' own layers."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlkernels.backends.transformers.attention import attention_forward as attention_forward  # pickles name it here
from vlkernels.backends.transformers.fused import add_normed, feed_forward, is_fused_mlp, normed
from vlkernels.backends.transformers.job import DecodeStep, ModelJob
from vlkernels.backends.transformers.pack_sizes import checkpointing, free_cache_after_backward
from vlkernels.backends.transformers.replacement import Replacement, unwrapped
from vlkernels.backends.transformers.routers import recording_routers
from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.frameworks.transformers_releases import CHECKPOINTS_IN_FORWARD
from vlkernels.layout.rules import mlp_tiles
from vlkernels.ops.tiled import tiled
from vlkernels.runtime.offload import Offload, same_storage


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
    rotation, choice = _rotation(decoder, hidden, job.positions), job.retention.choice
    offloaded = choice.offloaded if choice else len(decoder.layers) * job.settings.offload
    offload, switches = Offload(offloaded), choice is not None and not job.parts.checkpoint_wrappers

    with recording_routers(job.request.router_logits) as router_logits:
        for index, layer in enumerate(decoder.layers):
            job.remember(mixer_of(layer).layer_idx, layer)
            with ExitStack() as stack:
                if choice and switches:
                    for inner in unwrapped([layer], "input_layernorm"):
                        stack.enter_context(checkpointing(inner, index < choice.recomputed, hidden))
                if offloaded and index <= offloaded and (choice is None or index < choice.recomputed):
                    stack.enter_context(offload.saving(same_storage(hidden)))
                # The job goes where the mask would. If the model were unpatched before a checkpointed layer is run
                # again, the stock attention would fail on it rather than give a wrong gradient.
                hidden = layer(hidden, attention_mask=job, position_embeddings=rotation)
            if index + 1 < len(features):
                hidden = job.add_deepstack(hidden.squeeze(0), features[index + 1])[None]
    offload.settle()
    if choice and choice.without_attention < len(decoder.layers):
        free_cache_after_backward(hidden)
    hidden = job.live.widen(hidden.squeeze(0)) if job.live else hidden.squeeze(0)
    return decoder.norm(job.select(hidden)), *router_logits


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
    layer, index, backend = call.module, mixer_of(call.module).layer_idx, job.settings.backend
    pack = job if isinstance(job, ModelJob) else None

    def run(hidden: Tensor) -> Tensor:
        # Any checkpoint around the layer comes through here again in backward. A compiled graph repeats itself.
        with pack.restored(index) if pack and not torch.compiler.is_compiling() else nullcontext():
            mixed = _mix(layer, normed(layer.input_layernorm, hidden, backend), kwargs)
            if pack and (live := pack.live_in(index)):
                hidden = live.narrow(hidden.squeeze(0))[None]
            hidden, x = add_normed(layer.post_attention_layernorm, hidden, mixed, backend)
            del mixed
            return hidden + (_feed_forward(layer, x, pack, index) if pack else feed_forward(layer.mlp, x, backend))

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


def _feed_forward(layer: Any, x: Tensor, job: ModelJob, index: int) -> Tensor:
    mlp, config, backend = layer.mlp, job.parts.config, job.settings.backend
    choice = None if torch.compiler.is_compiling() else job.retention.choice  # one graph serves all the layers
    run = partial(feed_forward, mlp, backend=backend)
    sparse = hasattr(mlp, "gate")  # then each token is also copied once for each of its experts
    tiles = mlp_tiles(
        x.shape[1], config.num_experts_per_tok * config.hidden_size if sparse else config.intermediate_size
    )
    is_whole = choice is not None and index >= choice.recomputed
    if is_whole or not job.settings.tile_mlp or job.request.router_logits or gathers_per_call(mlp):
        return run(x)
    # Under a checkpoint even one tile saves work, as its second run leaves out the last product.
    if tiles == 1 and not (choice and is_fused_mlp(mlp, backend)):
        return run(x)
    trained = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
    if any(parameter._backward_hooks for parameter in trained):  # they would be run on every tile's gradient too
        return run(x)
    return tiled(run, x, trained, tiles, [mlp], rerun=partial(run, unread=True))
