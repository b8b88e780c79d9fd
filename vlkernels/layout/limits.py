"""Sizes beyond which input is refused. Each is far above real use and keeps row numbers inside int32."""

import operator
from typing import Any

MAX_TOKENS = 2**24
BACKENDS = ("triton", "torch", "cudnn", "flash")
MAX_FRAMES = 100_000
MAX_RANKS = 4096
MAX_GPU_GIB = 2**14


def whole_number(value: Any, name: str, least: int, most: int | None = None) -> int:
    """`value` as an int, or an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} is {number:,}, over the limit of {most:,}; ask for fewer")
    return number


def check_token_count(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(
            f"{tokens:,} tokens are over the limit of {MAX_TOKENS:,} in one pack or batch; split the batch"
        )
