"""Sizes beyond which input is refused. Each is far above real use and keeps token indexes inside int32."""

import operator
from contextlib import suppress

MAX_TOKENS = 2**24
BACKENDS = ("triton", "torch", "cudnn", "flash")
MAX_FRAMES = 100_000
MAX_RANKS = 4096
MAX_GPU_GIB = 2**14


def whole_number(value: object, name: str, least: int, most: int | None = None) -> int:
    """Return `value` as an int, or raise an error that names it."""
    number = None
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        with suppress(TypeError):  # a tensor of floats has the method too
            number = operator.index(value)
    if number is None:
        raise TypeError(f"{name} must be an integer, got {value!r}")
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
