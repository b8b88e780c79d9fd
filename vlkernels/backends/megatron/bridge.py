"""Megatron-Bridge's providers: their models get our attention, the chunked tower and the runner."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from vlkernels.backends.megatron.attention import check_config
from vlkernels.backends.megatron.bridge_tower import chunk_tower
from vlkernels.backends.megatron.layers import adopt_layers
from vlkernels.backends.megatron.runner import Runner
from vlkernels.backends.megatron.whole_tower import WholeTowerRunner
from vlkernels.frameworks.requirements import BRIDGE
from vlkernels.layout.limits import whole_number
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.layout.transfers import to_device
from vlkernels.models import FAMILIES
from vlkernels.models.family import MegatronSpec
from vlkernels.packing.architecture import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Architecture,
    DeltaNet,
    Vocabulary,
    geometry_of,
)
from vlkernels.runtime.job import Job
from vlkernels.runtime.tower import TowerWork

if TYPE_CHECKING:
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.core.transformer import MegatronModule


_TEXT_PROVIDER = "megatron.bridge.models.gpt_provider.GPTModelProvider"
_SPECS = [family.megatron for family in FAMILIES if family.megatron]


def patch_provider(provider: "GPTModelProvider", vision_chunk: int | None = None) -> "GPTModelProvider":
    """Make the models that this provider builds use vlkernels, and return it. Other providers are left as they are.

    The tower is recomputed in backward, and each distinct frame pair is encoded once across the CP ranks; this replaces
    `vision_dp_when_cp`. A tensor-parallel tower uses `CoreAttention` too, and the TP ranks encode a pair together.
    Qwen2.5-VL's is whole on every rank, so they share the pairs out. A recomputed weight cannot tell DDP that its
    gradient was fused, so the tower and a pack's output layer run without `gradient_accumulation_fusion`; the decoder
    keeps it. In a pack, entries that pad the vocabulary get no probability.

    `model(input_ids, ...)` takes and returns what it does without the patch. It shares no prompt, and every CP rank
    gets all the features.

    Args:
        provider: that of Qwen3-VL, Qwen3.5 or Qwen2.5-VL, or of text-only Qwen3 or Qwen2.5; dense or MoE.
        vision_chunk: patches per tower call; 8192 if None.
    """
    if (variant := getattr(provider, "experimental_attention_variant", None)) not in (None, "gated_delta_net", "gdn"):
        raise TypeError(f"this provider's {variant} layers cannot run on a pack; train it without vlkernels")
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
    adopt_layers(model)
    architecture = _architecture(settings, with_tower)
    if not with_tower:
        Runner(model, architecture, chunk).install()
        return
    spec = _spec_of(settings)
    architecture = spec.with_vision(architecture, settings.vision_config)
    if spec.bridge_whole_tower:
        WholeTowerRunner(model, architecture, chunk, spec.bridge_whole_tower).install()
        return
    if model.vision_model is not None:
        chunk_tower(model, chunk)
    if not getattr(model, "use_dist_train", False):  # which gives the tower and the decoder ranks of their own
        BridgeVisionRunner(model, architecture, chunk).install()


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
            # A hybrid model's subclass takes its positions from the stock forward alone.
            base: Any = next(kind for kind in type(rotary).__mro__ if "apply_interleaved_mrope" in vars(kind))
            return base.forward(rotary, job.positions[:, None], self.gpt.config.mrope_section)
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


def _spec_of(provider: "GPTModelProvider") -> MegatronSpec:
    return next(spec for spec in _SPECS if isinstance(provider, tuple(BRIDGE.require(*spec.bridge_providers))))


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
    net = _delta_net(provider)
    return Architecture(
        Vocabulary(provider.vocab_size, *(getattr(provider, f"{mark}_token_id") for mark in marks)),
        provider.num_attention_heads,
        provider.num_query_groups,
        layers=_layer_kinds(provider) if net else (FULL_ATTENTION,) * provider.num_layers,
        position_axes=3 if with_tower else 1,
        experts_per_token=provider.moe_router_topk if provider.num_moe_experts else 0,
        has_qk_norm=provider.qk_layernorm,
        has_output_gate=getattr(provider, "attention_output_gate", False),
        delta_net=net,
        geometry=geometry_of(provider.vision_config) if with_tower else None,
        tower_width=provider.vision_config.hidden_size if with_tower else 0,
    )


def _delta_net(provider: "GPTModelProvider") -> DeltaNet | None:
    if not getattr(provider, "experimental_attention_variant", None):
        return None
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    return DeltaNet(*(getattr(provider, f"linear_{name}") for name in names))


def _layer_kinds(provider: "GPTModelProvider") -> tuple[str, ...]:
    if isinstance(recurs := provider.linear_attention_freq, int):  # every so many layers, one attends
        recurs = [number % recurs > 0 for number in range(1, provider.num_layers + 1)]
    return tuple(LINEAR_ATTENTION if is_recurrent else FULL_ATTENTION for is_recurrent in recurs)
