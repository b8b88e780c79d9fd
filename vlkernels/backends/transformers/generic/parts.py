"""The generic path's `Parts`. Their methods are described in `protocol.py`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.adapter_sizes import unfused_adapters, with_adapters
from vlkernels.backends.transformers.generic.attention import DecoderPass
from vlkernels.backends.transformers.generic.check import check_model
from vlkernels.backends.transformers.generic.decoder import run_decoder
from vlkernels.backends.transformers.generic.forward import GenericForward
from vlkernels.backends.transformers.generic.stock import logits_of
from vlkernels.backends.transformers.generic.structure import GenericState, Structure
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.memory.footprint import LayerSizes, PackFootprint
from vlkernels.runtime.job import Job


class GenericParts(Structure):
    has_chunked_tower = False

    def note_patch(self, settings: PatchSettings, forward: Replacement | None) -> None:
        # Patching again has the model checked again, as after a change to its config.
        settings.generic = GenericState(self.state.media_modules, forward or self.state.forward)

    def check_on_first_use(self, model: nn.Module) -> None:
        if self.state.observed is None:
            check_model(model, self)

    def unsupported_setup(self) -> None:
        """The layers' own code runs, so only the wrappers are looked at here. Attention checks the rest as it runs."""
        self.check_wrappers()

    def has_balance_loss(self) -> bool:
        is_sparse = self.architecture.experts_per_token > 0
        if is_sparse and not self.observed.has_balance_loss:
            fix = "leave return_aux_loss out, or set the trainer's router_aux_loss_coef to 0"
            raise self.refusal("it does not compute the usual load-balancing loss from its router logits", fix)
        return is_sparse

    def sizing(
        self, common: PackFootprint, settings: PatchSettings, dtype: torch.dtype, has_kernels: bool, router_logits: bool
    ) -> PackFootprint:
        levels = 0 if self.tower is None else 2 * settings.cp_size  # each rank has all features and their gradients
        return replace(common, layers=[self._layer_sizes(layer, dtype) for layer in self.layers], levels=levels)

    def forward_for(self, job: Job, settings: PatchSettings) -> GenericForward:
        return GenericForward(job, self, settings)

    def step(self, step: DecodeStep) -> Tensor:
        """The caller has checked the mask in the prompts' pass, and the lengths against `length_limit`."""
        inputs = step.tokens if self.tower is None else self.embedding(step.tokens[None])[0]
        return run_decoder(DecoderPass(self, step.attend, longest=1, checks_mask=False), inputs, step.positions)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return logits_of(self, hidden)

    def _layer_sizes(self, layer: nn.Module, dtype: torch.dtype) -> LayerSizes:
        """Read the sizes by the config's usual names, and guess high where it has others."""
        architecture, width = self.architecture, self.embedding.weight.shape[-1]
        head_size = self.observed.head_size if self.state.observed else max(width // architecture.heads, 256)
        queries, keys = architecture.heads * head_size, architecture.kv_heads * head_size
        inner = self._largest("intermediate_size", "ffn_dim") or 4 * width
        if experts := architecture.experts_per_token:
            inner = max(inner, (1 + experts) * (self._largest("moe_intermediate_size") or inner))
        norms = sum("norm" in type(module).__name__.lower() for module in layer.children())
        other = max(norms - 2, 0) * 4 * width  # as many values as a norm that is not fused saves
        sizes = LayerSizes(width, queries, keys, inner, False, experts, other)
        return with_adapters(sizes, layer, dtype, [], unfused_adapters(layer))

    def _largest(self, *names: str) -> int:
        """Return the largest of the sizes that the config has by these names, once or for each layer."""
        return max(int(np.max(getattr(self.config, name, None) or 0)) for name in names)
