"""Megatron-Bridge's providers: their models get our attention, the chunked tower and the runner."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from vlkernels.backends.megatron.attention import CoreAttention, check_config
from vlkernels.backends.megatron.bridge_tower import chunk_tower
from vlkernels.backends.megatron.runner import Runner
from vlkernels.frameworks.requirements import BRIDGE
from vlkernels.layout.limits import whole_number
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.layout.transfers import to_device
from vlkernels.models import FAMILIES
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture, Vocabulary, geometry_of
from vlkernels.runtime.job import Job
from vlkernels.runtime.tower import TowerWork

if TYPE_CHECKING:
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.attention import Attention


_TEXT_PROVIDER = "megatron.bridge.models.gpt_provider.GPTModelProvider"
_SPECS = [family.megatron for family in FAMILIES if family.megatron]


def patch_provider(provider: "GPTModelProvider", vision_chunk: int | None = None) -> "GPTModelProvider":
    """Make the models that this provider builds use vlkernels, and return it. Other providers are left as they are.

    The tower uses `CoreAttention` too, and is recomputed in backward. Each distinct frame pair is encoded once across
    the CP ranks; this replaces `vision_dp_when_cp`. Its weights are tensor-parallel, so the TP ranks encode a pair
    together. A recomputed weight cannot tell DDP that its gradient was fused, so the tower and a pack's output layer
    run without `gradient_accumulation_fusion`; the decoder keeps it. In a pack, entries that pad the vocabulary get no
    probability.

    `model(input_ids, ...)` takes and returns what it does without the patch. It shares no prompt, and every CP rank
    gets all the features.

    Args:
        provider: a `Qwen3VLModelProvider` or `Qwen3VLMoEModelProvider`, or text-only Qwen3's `GPTModelProvider`.
        vision_chunk: patches per tower call; 8192 if None.
    """
    if variant := getattr(provider, "experimental_attention_variant", None):
        raise TypeError(f"this provider's {variant} layers run on a pack only under Transformers; train it with FSDP2")
    classes = _vision_providers()
    if not isinstance(provider, classes):
        text_class, provide = BRIDGE.require(_TEXT_PROVIDER, f"{_TEXT_PROVIDER}.provide")
        if getattr(type(provider), "provide", None) is not provide:
            raise TypeError(
                f"expected a {', '.join(kind.__name__ for kind in classes)} or plain {text_class.__name__}, got "
                f"{type(provider).__name__}; for other models, set transformer_layer_spec to with_core_attention(spec)"
            )
        classes = (text_class,)
    _switch_on(classes, provider, vision_chunk)
    return provider


def adopt(model: "MegatronModule", settings: "GPTModelProvider", chunk: int, with_tower: bool = False) -> None:
    """Give a model that is built our attention and the runner. `settings` has its sizes, under a provider's names."""
    for module in list(model.modules()):
        if hasattr(module, "core_attention"):
            module.core_attention = _core_attention_for(module)
    if with_tower and model.vision_model is not None:
        chunk_tower(model, chunk)
    if not getattr(model, "use_dist_train", False):  # which gives the tower and the decoder ranks of their own
        (BridgeVisionRunner if with_tower else Runner)(model, _architecture(settings, with_tower), chunk).install()


class BridgeVisionRunner(Runner):
    """Runs packs on Bridge's vision-language models, whose tower is tensor-parallel."""

    tower_is_split = True

    def tower(self) -> Any:
        return self.model.vision_model

    def encode(self, work: TowerWork) -> Sequence[Tensor]:
        return self.tower()(vlk_work=work)

    def angles(self, job: Job) -> Tensor:
        rotary = self.gpt.rotary_pos_emb
        before, rotary.is_thd_format = rotary.is_thd_format, True  # or it would take a zigzag of these positions
        try:
            return rotary(job.positions[:, None], self.gpt.mrope_section)
        finally:
            rotary.is_thd_format = before

    def packed_seq_params(self, job: Job) -> Any:
        """Describe one thd sequence, which this model's attention expects. Its angles are per token all the same."""
        from megatron.core.packed_seq_params import PackedSeqParams

        tokens = len(job.shard.rows)
        offsets = to_device(np.array([0, tokens], dtype=np.int32), job.shard.device)
        return PackedSeqParams("thd", offsets, offsets, max_seqlen_q=tokens, max_seqlen_kv=tokens)


def _vision_providers() -> tuple[Any, ...]:
    names = [name for spec in _SPECS for name in spec.bridge_providers]
    hooks = [*(f"{name}.provide" for name in names), *(hook for spec in _SPECS for hook in spec.bridge_hooks)]
    return tuple(BRIDGE.require(*names, *hooks)[: len(names)])


def _switch_on(classes: tuple[Any, ...], provider: "GPTModelProvider", vision_chunk: int | None) -> None:
    """Mark the provider with a number, because a provider is also the model's config and is often copied."""
    chunk = DEFAULT_CHUNK_PATCHES if vision_chunk is None else whole_number(vision_chunk, "vision_chunk", least=1)
    BRIDGE.warn_if_untested()
    for kind in classes:
        if "_vlkernels_chunk" not in vars(kind):
            kind.provide, kind._vlkernels_chunk = _providing(kind.provide, kind in _vision_providers()), None
    provider._vlkernels_chunk = chunk


def _providing(stock: Callable[..., Any], with_tower: bool) -> Callable[..., Any]:
    @wraps(stock)
    def provide(provider: "GPTModelProvider", *args: object, **kwargs: object) -> Any:
        # A provider with a tower builds its language model alone through the text provider's method.
        if (chunk := provider._vlkernels_chunk) is None or with_tower != isinstance(provider, _vision_providers()):
            return stock(provider, *args, **kwargs)
        check_config(provider)
        if with_tower:
            if getattr(provider, "vision_cuda_graph_impl", "none") != "none":  # Bridge 0.4 has no such field
                raise ValueError("the chunked tower cannot be captured; set vision_cuda_graph_impl to 'none'")
            provider.vision_dp_when_cp = False  # the runtime places the frames
        model = stock(provider, *args, **kwargs)
        adopt(model, provider, chunk, with_tower)
        return model

    return provide


def _architecture(provider: "GPTModelProvider", with_tower: bool) -> Architecture:
    """Describe the model from its provider, which keeps no Transformers config to ask a family about."""
    marks = ("image", "video", "vision_start", "vision_end") if with_tower else ()
    return Architecture(
        Vocabulary(provider.vocab_size, *(getattr(provider, f"{mark}_token_id") for mark in marks)),
        provider.num_attention_heads,
        provider.num_query_groups,
        layers=(FULL_ATTENTION,) * provider.num_layers,
        position_axes=3 if with_tower else 1,
        experts_per_token=provider.moe_router_topk if provider.num_moe_experts else 0,
        geometry=geometry_of(provider.vision_config) if with_tower else None,
        tower_width=provider.vision_config.hidden_size if with_tower else 0,
    )


def _core_attention_for(layer: "Attention") -> CoreAttention:
    config, exchange = layer.config, layer.config.cp_comm_type
    return CoreAttention(
        config,
        layer.layer_number,
        layer.attn_mask_type,
        layer.attention_type,
        exchange[layer.layer_number - 1] if isinstance(exchange, list) else exchange,
        config.softmax_scale,
        layer.pg_collection,
    )
