"""The options that every backend and engine has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES


@dataclass
class Settings:
    """These are the arguments of `vlkernels.patch` with the same names."""

    vision_chunk: int = DEFAULT_CHUNK_PATCHES
    backend: str = "auto"  # of the kernels
    all_to_all: int | None = None
    activation_budget: int | str | None = None  # from `read_budget`; None leaves it to VLKERNELS_ACTIVATION_BUDGET


class ReplacedForward(Protocol):
    """The first argument of a function that stands in for a module's `forward`."""

    module: Any
    settings: Settings

    @property
    def stock(self) -> Callable[..., Any]:
        """The forward that was replaced."""
