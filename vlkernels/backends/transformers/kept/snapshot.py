"""Whether a model is still the one that ran some prompts."""

import torch
from torch import nn

from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_of
from vlkernels.runtime.dropout import applies_dropout
from vlkernels.runtime.tower_state import precision_of, switches_of
from vlkernels.runtime.weight_guard import WeightWatch


class Snapshot:
    """Each comparison reads the weights once; under FSDP2, this rank's shards."""

    def __init__(self, model: nn.Module, lm: nn.Module, settings: PatchSettings) -> None:
        self._model, self._lm, self._settings = model, lm, settings
        self._weights, self._setup = WeightWatch(list(lm.modules())), self._describe(settings)
        self.learns, self._trained, self.has_dropout = torch.is_grad_enabled(), _trained(lm), applies_dropout(lm)

    def change(self, lm: nn.Module, settings: PatchSettings) -> str | None:
        """Say why `lm`, called now, would not give the prompts the same keys and values, or the same gradients."""
        if lm is not self._lm or settings is not self._settings:
            return "another model ran them"
        for name, value in self._describe(settings).items():
            if value != self._setup[name]:
                return f"{name} changed since they ran"
        if torch.is_grad_enabled() and not self.learns:
            return "they ran without gradients, and this call has gradients on"
        if torch.is_grad_enabled() and _trained(lm) != self._trained:
            return "other parameters are trained than when they ran"
        return (weight := self._weights.change()) and f"{weight} since they ran"

    def _describe(self, settings: PatchSettings) -> dict[str, object]:
        with autocast_of(self._model):
            precision = precision_of(self._lm)
        return {
            "the model's adapters, modules or their settings have": switches_of(self._lm),
            "the precision or the autocast has": precision,
            "the context-parallel group has": settings.cp and settings.cp.group,
        }


def _trained(lm: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in lm.parameters()]
