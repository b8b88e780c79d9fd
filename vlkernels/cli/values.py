"""Numbers and sizes on the command line, as people type them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Container
from unicodedata import normalize

from vlkernels.limits import MAX_GPU_GIB

_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[,._ '\u2019])\d{3}((?P=mark)\d{3})*)((?!(?P=mark))[.,](?P<fraction>\d+))?"
)
_NAMED_SIZES = {"vga": (480, 640), "hd": (720, 1280), "fhd": (1080, 1920), "4k": (2160, 3840), "8k": (4320, 7680)}
_MOST_SIDE = 2**15


def _with_unit(text: str, units: dict[str, float], wholes: Container[str] = ()) -> float | None:
    parts = re.fullmatch(r"\+?(.*?\d\.?)\s*([a-z%]*)", normalize("NFKC", text).strip().lower())
    if not parts or parts[2] not in units or (number := _number(parts[1], parts[2] in wholes, text)) is None:
        return None
    return number * units[parts[2]]


def _number(digits: str, is_whole: bool, text: str) -> float | None:
    """A comma or a point may mark the fraction, or part the thousands. Only a whole number leaves no doubt of 1,024."""
    if not is_whole and re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise ArgumentTypeError(
            f"{text} could mean {digits.replace(',', '')} or {digits.replace(',', '.')}; write it without the comma"
        )
    if is_whole and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits):
        raise ArgumentTypeError(
            f"{text} could mean {digits.replace('.', '')} or a fraction; write it without the point"
        )
    plain = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", digits)
    if not plain and (grouped := _GROUPED.fullmatch(digits)):
        return float(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['fraction'] or 0}")
    return float(digits.replace(",", ".")) if plain or re.fullmatch(r"\d*,\d+", digits) else None


def count(least: int, most: int) -> Callable[[str], int]:
    """32k is 32,768, as in a context length."""

    def parse(text: str) -> int:
        number = _with_unit(text, {"": 1, "k": 2**10, "m": 2**20}, wholes=[""])
        if number is None or not least <= number <= most or (number % 1 and text.strip()[-1].isdigit()):
            raise ArgumentTypeError(f"expected a whole number from {least:,} to the limit of {most:,}, got {text}")
        return round(number)

    return parse


def gibibytes(text: str) -> float:
    """GB is read as GiB, as GPUs are labelled."""
    scales = {"m": 2**-10, "g": 1, "t": 2**10}
    units = {unit + end: scale for unit, scale in scales.items() for end in ("", "b", "ib")}
    size = _with_unit(text, {"": 1} | units, wholes=["m", "mb", "mib"])
    if size is None or not 0 < size <= MAX_GPU_GIB:
        raise ArgumentTypeError(f"expected the memory of one GPU, such as 80, 80GB or 81559MiB, got {text}")
    return size


def share(text: str) -> float:
    value = _with_unit(text, {"": 1, "%": 0.01})
    if value is None or value >= 1:
        raise ArgumentTypeError(f"expected a share below 1, such as 0.3 or 30%, got {text}")
    return round(value, 6)


def rate(text: str) -> float:
    value = _with_unit(text, {"": 1})
    if value is None or not 1e-3 <= value <= 1e6:
        raise ArgumentTypeError(f"expected a number from 0.001 to 1,000,000, got {text}")
    return value


def resolution(text: str) -> tuple[int, int]:
    """Height and width, from WIDTHxHEIGHT, or from a 16:9 name such as 720p."""
    name = re.sub(r"\s", "", normalize("NFKC", text).lower())
    size = _NAMED_SIZES.get(name, (0, 0))
    if sides := re.fullmatch(r"(\d+)[x*\u00d7](\d+)", name):
        size = int(sides[2]), int(sides[1])
    elif lines := re.fullmatch(r"(\d{1,5})p", name):
        size = int(lines[1]), 2 * round(int(lines[1]) * 8 / 9)
    if not 0 < min(size) <= max(size) <= _MOST_SIDE:
        raise ArgumentTypeError(
            f"expected a size such as 1280x720, 720p or 4k, up to {_MOST_SIDE:,} a side, got {text}"
        )
    return size


def pixels(text: str) -> int:
    """A count, or a resolution whose area is meant."""
    if re.search(r"[x*\u00d7p]", text.lower()):
        height, width = resolution(text)
        text = str(height * width)
    return count(1024, 2**24)(text)
