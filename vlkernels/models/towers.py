"""What a family supplies to run its vision tower in chunks, and how that code is found."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor, nn

from vlkernels.frameworks.wrapped_modules import is_a, peft_copies
from vlkernels.models import FAMILIES
from vlkernels.runtime.tower import TowerWork

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TowerCode(Protocol):
    """The functions of the module that a `TowerSpec` names."""

    def replacements(self, tower: "PreTrainedModel") -> list[tuple[nn.Module, Callable[..., object]]]:
        """List the modules inside the tower whose forward is replaced, each with its new one."""

    def encode(
        self, tower: "PreTrainedModel", work: TowerWork, device: torch.device, with_last_hidden: bool
    ) -> list[Tensor]:
        """Return the features, each DeepStack level's and, if asked for, the last block's output."""


def tower_code(tower: nn.Module) -> TowerCode:
    """Find the code for a tuned family's tower, which PEFT may have wrapped."""
    inner = peft_copies([tower])[0]
    for family in FAMILIES:
        if family.tower and is_a(inner, family.tower.classes):
            return cast(TowerCode, import_module(family.tower.code))
    known = [name for family in FAMILIES if family.tower for name in family.tower.classes]
    raise TypeError(f"expected a vision tower of Transformers, one of {', '.join(known)}; got {type(inner).__name__}")
