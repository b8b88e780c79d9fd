"""Numbers with units, as people type them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Container
from unicodedata import normalize

_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[,._ '\u2019])\d{3}((?P=mark)\d{3})*)((?!(?P=mark))[.,](?P<fraction>\d+))?"
)
_SCALES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SIZES = {unit + end: scale for unit, scale in _SCALES.items() for end in ("", "b", "ib")}


class AmbiguousNumber(ArgumentTypeError, ValueError):
    """It is an ArgumentTypeError too, so that argparse shows its message."""


def size_in_bytes(text: str, bare_unit: int) -> float | None:
    """Read a size, or return None. GB is read as GiB, as GPUs are labelled."""
    return with_unit(text, {"": bare_unit, **_SIZES}, wholes=["m", "mb", "mib", *[""] * (bare_unit == 1)])


def with_unit(text: str, units: dict[str, float], wholes: Container[str] = ()) -> float | None:
    """Read a number times one of `units`, or return None. A number with a unit in `wholes` is taken to be whole."""
    parts = re.fullmatch(r"\+?(.*?\d\.?)\s*([a-z%]*)", normalize("NFKC", text).strip().lower())
    if not parts or parts[2] not in units or (number := _number(parts[1], parts[2] in wholes, text)) is None:
        return None
    return number * units[parts[2]]


def _number(digits: str, is_whole: bool, text: str) -> float | None:
    """Read digits whose comma or point may mark a fraction or thousands. Only a whole 1,024 is unambiguous."""
    if not is_whole and re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise AmbiguousNumber(
            f"{text} could mean {digits.replace(',', '')} or {digits.replace(',', '.')}; write it without the comma"
        )
    if is_whole and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits):
        raise AmbiguousNumber(f"{text} could mean {digits.replace('.', '')} or a fraction; write it without the point")
    plain = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", digits)
    if not plain and (grouped := _GROUPED.fullmatch(digits)):
        return float(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['fraction'] or 0}")
    return float(digits.replace(",", ".")) if plain or re.fullmatch(r"\d*,\d+", digits) else None
