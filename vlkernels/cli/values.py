"""Numbers and sizes on the command line, as people type them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from unicodedata import normalize

from vlkernels.layout.limits import MAX_GPU_GIB
from vlkernels.memory.checkpoint_levels import AUTO, OFF
from vlkernels.memory.quantities import size_in_bytes, with_unit

_NAMED_SIZES = {"vga": (480, 640), "hd": (720, 1280), "fhd": (1080, 1920), "4k": (2160, 3840), "8k": (4320, 7680)}
_SECONDS = (
    dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0)
    | dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0)
    | dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0)
)
_MAX_SIDE = 2**15


def count(least: int, most: int) -> Callable[[str], int]:
    """Make a parser of whole numbers. 32k is 32,768, as in a context length."""

    def parse(text: str) -> int:
        number = with_unit(text, {"": 1, "k": 2**10, "m": 2**20}, wholes=[""])
        if number is None or not least <= number <= most or (number % 1 and text.strip()[-1].isdigit()):
            raise ArgumentTypeError(f"expected a whole number from {least:,} to the limit of {most:,}, got {text}")
        return round(number)

    return parse


def gibibytes(text: str) -> float:
    size = (size_in_bytes(text, bare_unit=2**30) or 0) / 2**30
    if not 0 < size <= MAX_GPU_GIB:
        raise ArgumentTypeError(f"expected the memory of one GPU, such as 80, 80GB or 81559MiB, got {text}")
    return size


def budget(text: str) -> int | str:
    """Read an activation budget. A bare number is in GiB, as for a GPU's memory."""
    if (word := text.strip().lower()) in (AUTO, OFF):
        return word
    size = size_in_bytes(text, bare_unit=2**30) or 0
    if not 2**20 <= size <= MAX_GPU_GIB * 2**30:
        raise ArgumentTypeError(f"expected a size such as 36 (GiB), 36GB or 512MiB, or auto or off, got {text}")
    return int(size)


def seconds(text: str) -> float:
    """Read a time such as 90, 90s, 1.5min, 1m30s or 1:30."""
    typed = normalize("NFKC", text).strip().lower()
    if re.fullmatch(r"\d+(:[0-5]\d){1,2}(\.\d+)?", typed):
        parts = [float(part) * 60**place for place, part in enumerate(reversed(typed.split(":")))]
    else:
        parts = [with_unit(part, _SECONDS) or 0 for part in re.split(r"(?<=[a-z])\s*(?=\d)", typed)]
        if len(parts) > 1 and not typed[-1].isalpha():  # 1h30 could end in minutes or seconds
            parts = []
    if not 0 < sum(parts) <= 1e7 or (":" not in typed and not all(parts)):
        raise ArgumentTypeError(f"expected a length of time such as 90, 90s, 10min or 1:30, got {text}")
    return sum(parts)


def share(text: str) -> float:
    value = with_unit(text, {"": 1, "%": 0.01})
    if value is None or value >= 1:
        raise ArgumentTypeError(f"expected a share below 1, such as 0.3 or 30%, got {text}")
    return round(value, 6)


def rate(text: str) -> float:
    value = with_unit(text, {"": 1})
    if value is None or not 1e-3 <= value <= 1e6:
        raise ArgumentTypeError(f"expected a number from 0.001 to 1,000,000, got {text}")
    return value


def coefficient(text: str) -> float:
    value = with_unit(text, {"": 1})
    if value is None or value > 1:
        raise ArgumentTypeError(f"expected a number from 0 to 1, such as 0.04 or 1e-6, got {text}")
    return value


def resolution(text: str) -> tuple[int, int]:
    """Read height and width from WIDTHxHEIGHT, or from a 16:9 name such as 720p."""
    name = re.sub(r"\s", "", normalize("NFKC", text).lower())
    size = _NAMED_SIZES.get(name, (0, 0))
    if sides := re.fullmatch(r"(\d+)[x*\u00d7](\d+)", name):
        size = int(sides[2]), int(sides[1])
    elif lines := re.fullmatch(r"(\d{1,5})p", name):
        size = int(lines[1]), 2 * round(int(lines[1]) * 8 / 9)
    if not 0 < min(size) <= max(size) <= _MAX_SIDE:
        raise ArgumentTypeError(f"expected a size such as 1280x720, 720p or 4k, up to {_MAX_SIDE:,} a side, got {text}")
    return size


def pixels(text: str) -> int:
    """Read a count of pixels, or a resolution whose area is meant."""
    if re.search(r"[x*\u00d7p]", text.lower()):
        height, width = resolution(text)
        text = str(height * width)
    return count(1024, 2**24)(text)
