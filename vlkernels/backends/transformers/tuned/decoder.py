"""The decoder over a pack, on Transformers' own layers."""

from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer as Layer
from transformers import PreTrainedModel

from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.layer_call import layer_keywords
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.backends.transformers.step import DecodeStep, run_step
from vlkernels.backends.transformers.tuned.checkpoints import checkpointing, free_cache_after_backward
from vlkernels.backends.transformers.tuned.fused import add_normed, feed_forward, is_fused_mlp, normed
from vlkernels.backends.transformers.tuned.layers import is_recurrent, is_sparse, mixer_of
from vlkernels.backends.transformers.tuned.routers import recording_routers
from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.frameworks.transformers_releases import CHECKPOINTS_IN_FORWARD
from vlkernels.frameworks.wrapped_modules import unwrapped
from vlkernels.layout.rules import mlp_tiles
from vlkernels.ops.tiled import tiled
from vlkernels.runtime.offload import Offload, same_storage


def decoder_forward(
    call: Replacement,
    *args: object,
    vlk_job: ModelJob | DecodeStep | None = None,
    vlk_features: tuple[Tensor, ...] = (),
    **kwargs: object,
) -> object:
    return call.stock(*args, **kwargs) if vlk_job is None else run_decoder(call.module, vlk_job, vlk_features)


def run_decoder(
    decoder: PreTrainedModel, job: ModelJob | DecodeStep, features: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Return the selected tokens' final hidden states, and then each layer's router logits if the job wants them."""
    if isinstance(job, DecodeStep):
        return (run_step(decoder, job),)
    hidden = job.embed(lambda ids: decoder.embed_tokens(ids).squeeze(0), features)[None]  # [1, tokens, width]
    keywords = layer_keywords(decoder, hidden, job.positions, job)
    choice = job.checkpoint_policy.choice  # None leaves it to the model's own checkpointing
    offloaded = choice.offloaded if choice else len(decoder.layers) * job.settings.offload
    offload = Offload(offloaded)

    with recording_routers(job.request.router_logits) as router_logits:
        for index, layer in enumerate(decoder.layers):
            job.remember(mixer_of(layer).layer_idx, layer)
            with ExitStack() as stack:
                if choice and not job.parts.checkpoint_wrappers:
                    for inner in unwrapped([layer], "input_layernorm"):
                        stack.enter_context(checkpointing(inner, index < choice.recomputed, hidden))
                if offloaded and index <= offloaded and (choice is None or index < choice.recomputed):
                    stack.enter_context(offload.saving(same_storage(hidden)))
                hidden = layer(hidden, **keywords)
            if index + 1 < len(features):
                hidden = job.add_deepstack(hidden.squeeze(0), features[index + 1])[None]
    offload.settle()
    if choice and choice.without_attention < len(decoder.layers):
        free_cache_after_backward(hidden)
    hidden = job.last_layer.widen(hidden.squeeze(0)) if job.last_layer else hidden.squeeze(0)
    return decoder.norm(job.select(hidden)), *router_logits


def layer_forward(
    call: Replacement, *args: Tensor, vlk_job: ModelJob | DecodeStep | None = None, **kwargs: object
) -> Tensor:
    """Run one decoder layer on [1, tokens, width], for a pack or for a decoding step."""
    if vlk_job is None:
        return call.stock(*args, **kwargs)
    layer, backend = call.module, vlk_job.settings.backend
    index = mixer_of(layer).layer_idx
    job = vlk_job if isinstance(vlk_job, ModelJob) else None

    def run(hidden: Tensor) -> Tensor:
        # Any checkpoint around the layer comes through here again in backward. A compiled graph repeats itself.
        with job.restored(index) if job and not torch.compiler.is_compiling() else nullcontext():
            mixed = _mix(layer, normed(layer.input_layernorm, hidden, backend), vlk_job=vlk_job, **kwargs)
            if job and (needed := job.needed_in(index)):
                hidden = needed.narrow(hidden.squeeze(0))[None]
            hidden, x = add_normed(layer.post_attention_layernorm, hidden, mixed, backend)
            del mixed
            return hidden + (_mlp(layer, x, job, index) if job else feed_forward(layer.mlp, x, backend))

    if CHECKPOINTS_IN_FORWARD and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(run, *args)
    return run(*args)


def _mix(layer: Layer, hidden: Tensor, **keywords: object) -> Tensor:
    output = mixer_of(layer)(hidden_states=hidden, **keywords)
    return output if is_recurrent(layer) else output[0]


def _mlp(layer: Layer, x: Tensor, job: ModelJob, index: int) -> Tensor:
    """Run the layer's MLP, in tiles of tokens where that is exact and saves memory or work."""
    mlp, config, backend = layer.mlp, job.parts.config, job.settings.backend
    choice = None if torch.compiler.is_compiling() else job.checkpoint_policy.choice  # all layers share one graph
    run = partial(feed_forward, mlp, backend=backend)
    is_uncheckpointed = choice is not None and index >= choice.recomputed
    if is_uncheckpointed or not job.settings.tile_mlp or job.request.router_logits or gathers_per_call(mlp):
        return run(x)
    # A sparse layer's widest activation is a copy of each token for each of its experts.
    widest = config.num_experts_per_tok * config.hidden_size if is_sparse(layer) else config.intermediate_size
    tiles = mlp_tiles(x.shape[1], widest)
    # Under a checkpoint even one tile saves work, as its second run leaves out the last product.
    if tiles == 1 and not (choice and is_fused_mlp(mlp, backend)):
        return run(x)
    trained = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
    if any(parameter._backward_hooks for parameter in trained):  # they would be run on every tile's gradient too
        return run(x)
    return tiled(run, x, trained, tiles, [mlp], rerun=partial(run, unread=True))
