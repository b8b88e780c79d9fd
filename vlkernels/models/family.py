"""What a family of models says about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlkernels.packing.architecture import Architecture


@dataclass(frozen=True)
class Family:
    """In the terms of Transformers, whose config every driver has. Nothing here imports it."""

    classes: dict[str, str]  # the language model's class for each `model_type`
    architecture: Callable[[Any], Architecture]  # from the config
    routers: tuple[str, ...]  # the classes whose first output is a mixture of experts' router logits
    decoder: str | None = None  # its attribute on the base model, unless it is the base model
    tower: str | None = None  # likewise, if there is one
