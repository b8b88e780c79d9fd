"""The options that every driver and engine has."""

from dataclasses import dataclass

from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES


@dataclass
class Settings:
    vision_chunk: int = DEFAULT_CHUNK_PATCHES
    backend: str = "auto"
    all_to_all: int | None = None
    activation_budget: int | str | None = None  # from `read_budget`; None leaves it to VLKERNELS_ACTIVATION_BUDGET
