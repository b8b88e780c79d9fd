"""The sizes of a pack on one pipeline stage, and Megatron's recomputation set from what the budget keeps."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from vlkernels.backends.megatron.delta_net import delta_net_of
from vlkernels.memory.footprint import RECURRENT_VALUES, LayerSizes, PackFootprint, megatron_footprint, megatron_layer
from vlkernels.runtime.checkpoint_policy import Budget, CheckpointPolicy, may_choose
from vlkernels.runtime.job import Job
from vlkernels.runtime.offload import Offload, same_storage
from vlkernels.runtime.tower import is_trained

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig, TransformerLayer
    from megatron.core.transformer.transformer_block import TransformerBlock


_RECOMPUTE = ("recompute_granularity", "recompute_method", "recompute_num_layers")


def checkpoint_policy_for(job: Job, gpt: "GPTModel", tower: nn.Module | None) -> CheckpointPolicy:
    if not (gpt.training and may_choose()) or (budget := _budget(gpt)) is None:
        return CheckpointPolicy()
    sizes = _sizing(gpt, tower, job.settings.vision_chunk).of(len(job.shard.rows), job.selection.count)
    config, first = gpt.config, gpt.decoder.layers[0].layer_number - 1
    selective = config.recompute_granularity == "selective" and "core_attn" in (config.recompute_modules or ())
    return CheckpointPolicy(sizes, budget.level_for(sizes), first_layer=first, reruns_attention=selective)


def max_tokens(gpt: "GPTModel", tower: nn.Module | None, vision_chunk: int) -> int | None:
    """Return the most tokens that fit on this context-parallel rank, or None if there is no budget."""
    if (budget := _budget(gpt)) is None:
        return None
    return budget.max_tokens(_sizing(gpt, tower, vision_chunk))


@contextmanager
def checkpointing(job: Job, decoder: "TransformerBlock", levels: Sequence[Tensor]) -> Iterator[None]:
    """Set Megatron's recomputation and our offloading from the job's policy, around the decoder's call."""
    choice, config = job.checkpoint_policy.choice, decoder.config
    with ExitStack() as stack:
        if choice and (choice.recomputed or config.recompute_granularity == "full"):
            stack.callback(vars(config).update, {name: getattr(config, name) for name in _RECOMPUTE})
            vars(config).update(zip(_RECOMPUTE, ("full", "block", choice.recomputed), strict=True))
        if choice and choice.offloaded:
            shape, others = (len(job.shard.held), 1, config.hidden_size), [same_storage(level) for level in levels]
            offload = Offload(choice.offloaded)
            stack.callback(offload.settle)
            stack.enter_context(offload.saving(lambda x: x.shape == shape and not any(same(x) for same in others)))
        yield


def _budget(gpt: "GPTModel") -> Budget | None:
    if not gpt.decoder.layers:
        return None
    weight, stages = next(gpt.parameters()), gpt.config.pipeline_model_parallel_size
    chunks = gpt.config.virtual_pipeline_model_parallel_size
    return Budget.of(None, weight, weight.device, packs=stages * (chunks + 1) if chunks else stages)


def _sizing(gpt: "GPTModel", tower: nn.Module | None, vision_chunk: int) -> PackFootprint:
    config, tp = gpt.config, gpt.config.tensor_model_parallel_size
    element, held = config.params_dtype.itemsize, 1 / tp if config.sequence_parallel else 1
    layers = [_layer_sizes(layer, config, element, held) for layer in gpt.decoder.layers]
    patches, trained = (0, False) if tower is None else (vision_chunk, is_trained(tower))
    vocabulary = gpt.post_process * gpt.vocab_size / tp
    return megatron_footprint(layers, element, config.context_parallel_size, held, vocabulary, patches, trained)


def _layer_sizes(layer: "TransformerLayer", config: "TransformerConfig", element: int, held: float) -> LayerSizes:
    """Size a layer. In a hybrid stack it has only a mixer or only an MLP."""
    tp, mixer = config.tensor_model_parallel_size, layer.self_attention
    queries = keys = other = 0
    if net := delta_net_of(mixer):
        has_kernels = element == 2 and next(mixer.parameters()).device.type != "cpu"
        other = RECURRENT_VALUES[has_kernels] * 2 * (net.key_heads * net.key_dim + net.value_heads * net.value_dim)
    elif hasattr(mixer, "core_attention"):
        heads = config.num_attention_heads, config.num_query_groups
        queries, keys = (config.kv_channels * max(1, count // tp) for count in heads)
        other = 3 * queries if getattr(config, "attention_output_gate", False) else 0
    adapted = any(word in name for name, _ in layer.named_parameters() for word in ("lora_", "adapter."))
    mlp = config.ffn_hidden_size if hasattr(layer.mlp, "linear_fc1") else 0
    experts: tuple[Any, ...] = ()
    if hasattr(layer.mlp, "router"):
        mlp = config.moe_shared_expert_intermediate_size or 0
        experts = config.moe_router_topk * held, config.moe_ffn_hidden_size, config.expert_tensor_parallel_size or 1
    fused = config.bias_activation_fusion
    sizes = megatron_layer(config.hidden_size, queries, keys, mlp / tp, element, fused, adapted, *experts)
    return replace(sizes, other_mixing=other)
