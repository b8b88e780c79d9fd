"""The tuned path's `Parts` and `PackForward`. Their methods are described in `protocol.py`."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from vlkernels.backends.transformers.replacement import PatchSettings, Replacement
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.backends.transformers.tuned.fused import is_fused_norm
from vlkernels.backends.transformers.tuned.layers import is_recurrent, is_sparse, layer_sizes, mixer_of
from vlkernels.backends.transformers.tuned.tower import call_tower, unsupported_tower
from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.frameworks.transformers_overrides import overridden
from vlkernels.frameworks.wrapped_modules import peft_copies, unwrapped
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.memory.footprint import PackFootprint, tower_bytes
from vlkernels.models import architecture_of, family_of
from vlkernels.ops.module_code import has_global_hooks
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.tokens import POSITION
from vlkernels.runtime.job import Job
from vlkernels.runtime.tower import is_trained


def decoder_of(base: PreTrainedModel) -> PreTrainedModel:
    """Return the decoder of a base model, `lm.model`. In a text model that is the base model itself."""
    attribute = family_of(base.config).decoder
    return getattr(base, attribute) if attribute else base


class TunedParts:
    """`lm` is None when the base model is called by itself, without the head."""

    has_chunked_tower = True

    def __init__(self, base: PreTrainedModel, lm: PreTrainedModel | None = None) -> None:
        self.base, self._lm = base, lm
        self.family, self.architecture = family_of(base.config), architecture_of(base.config)
        if self.family.needs_token_types:  # in Transformers; Megatron's models find the types themselves
            self.architecture = replace(self.architecture, needs_token_types=True)
        self.config, self.decoder = base.config.get_text_config(), decoder_of(base)
        self.tower: Any = getattr(base, self.family.tower.attribute) if self.family.tower else None
        self.head = nn.Identity() if lm is None else lm.lm_head

    @classmethod
    def of(cls, lm: PreTrainedModel) -> "TunedParts":
        return cls(lm.model, lm)

    @property
    def embedding(self) -> nn.Embedding:
        return self.decoder.embed_tokens

    @property
    def layers(self) -> list[Any]:
        return unwrapped(self.decoder.layers, "input_layernorm")

    @cached_property
    def checkpoint_wrappers(self) -> int:
        return max(sum(isinstance(m, CheckpointWrapper) for m in layer.modules()) for layer in self.decoder.layers)

    def check_structure(self) -> None:
        rope = self.config.rope_parameters["rope_type"]
        if "dynamic" in rope or rope == "longrope":
            raise ValueError(
                f"rope_type {rope!r} changes with the length of the padded batch, so a pack cannot match it; "
                "use 'default' or 'yarn'"
            )

    def note_patch(self, settings: PatchSettings, forward: Replacement | None) -> None:
        """The tuned path keeps nothing between calls."""

    def check_on_first_use(self, model: nn.Module) -> None:
        """A tuned family's layers are known, and `unsupported_setup` sees on each call that they are unchanged."""

    def unsupported_setup(self) -> str | None:
        layers = self.layers
        bypassed = [self.base, *layers, *peft_copies([self.decoder, *map(mixer_of, layers)])]
        if name := overridden(bypassed if self._lm is None else [self._lm, *bypassed]):
            return f"an overridden {name}"
        if self.tower is not None and (reason := unsupported_tower(self.tower)):
            return reason
        for layer in self.decoder.layers:
            mixer = mixer_of(layer)
            if is_recurrent(layer) and hasattr(mixer.conv1d, "base_layer"):
                return "an adapter on a recurrent layer's conv1d"
            if not is_recurrent(layer) and mixer.training and mixer.attention_dropout:
                return "attention dropout"
        return "is_causal=False" if getattr(self.config, "is_causal", True) is False else None

    def has_balance_loss(self) -> bool:
        return any(map(is_sparse, self.decoder.layers))

    def length_limit(self) -> None:
        return None

    def sizing(
        self, common: PackFootprint, settings: PatchSettings, dtype: torch.dtype, has_kernels: bool, router_logits: bool
    ) -> PackFootprint:
        layers, architecture = self.layers, self.architecture
        setup = replace(
            common.setup,
            fused=has_kernels and is_fused_norm(layers[-1].input_layernorm),
            tiled=settings.tile_mlp and not router_logits and not gathers_per_call(layers[-1].mlp),
        )
        sizes = [layer_sizes(one, self.config, architecture, dtype, settings.backend, has_kernels) for one in layers]
        sizing = replace(common, layers=sizes, setup=setup, fused_head=has_kernels)
        if self.tower is None:
            return sizing
        vision, trained = self.base.config.vision_config, is_trained(self.tower)
        widths = vision.hidden_size, vision.intermediate_size, vision.depth
        return replace(
            sizing,
            fixed=common.fixed + tower_bytes(*widths, settings.vision_chunk, dtype.itemsize, trained),
            levels=(1 + architecture.deepstack_levels) * (1 + trained),
        )

    def forward_for(self, job: Job, settings: PatchSettings) -> "TunedForward":
        return TunedForward(self)

    def step(self, step: DecodeStep) -> Tensor:
        return self.base(vlk_job=step)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


class TunedForward:
    """Every module is entered by its `__call__`, so that hooks and FSDP see it."""

    def __init__(self, parts: TunedParts) -> None:
        self._tower, self.may_narrow = parts.tower, _may_narrow(parts)

    def reserve(self, new_tokens: int) -> None:
        """The sequences may grow to any length."""

    def connect(self, model: nn.Module) -> None:
        """`plan_job` has already made the ranks' calls of the tower equally many."""

    def encode(self, lm: PreTrainedModel, job: Job) -> dict[Clip, Features]:
        # The base model is not called, but as a unit of FSDP it may hold some of the tower's weights.
        if isinstance(lm.model, FSDPModule):
            lm.model.unshard()
        features = job.encode_only(partial(call_tower, self._tower))
        if isinstance(lm.model, FSDPModule):
            lm.model.reshard()
        return features

    def hidden_states(self, lm: PreTrainedModel, job: Job) -> tuple[Tensor, ...]:
        return lm.model(vlk_job=job)

    def next_positions(self, job: Job, rows: Ints) -> Tensor:
        positions = job.request.pack.tokens[rows, POSITION].max(axis=1) + 1
        return to_device(positions, job.shard.device).expand(job.architecture.position_axes, -1)


def _may_narrow(parts: TunedParts) -> bool:
    """Tell whether the last layer may return fewer tokens than it gets: it attends, and only FSDP has hooks on it."""
    layers, architecture = parts.decoder.layers, parts.architecture
    last = getattr(layers[-1], "_checkpoint_wrapped_module", layers[-1])
    attention = last._modules.get("self_attn")
    if attention is None or last._compiled_call_impl or has_global_hooks():
        return False
    if len(layers) != len(architecture.layers) or len(layers) <= architecture.deepstack_levels:
        return False
    hooks = [hook for module in (layers[-1], last, attention) for hook in module._forward_hooks.values()]
    return all((getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp") for hook in hooks)
