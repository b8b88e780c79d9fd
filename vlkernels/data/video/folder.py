"""Which files of a folder are frames, and in what order."""

import mimetypes
import re
from decimal import Decimal
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from vlkernels.data.video.sources import MediaError

_NO_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF")  # formats that Pillow lists
_OTHER_PICTURES = (".dng", ".exr", ".hdr", ".heic", ".heif", ".jxl")  # an error names these, unless a plugin reads them
# A minus is a sign only where it cannot be a hyphen. Three dotted numbers are a date or a time of day.
_INTEGER = r"(?:(?<![^_= ])-)?\d+"
_DECIMAL = rf"(?<!\d[.,]){_INTEGER}[.,]\d+(?![.,]?\d)"


def frame_files(folder: Path) -> list[Path]:
    formats = Image.registered_extensions()
    files = [file for file in folder.iterdir() if not file.name.startswith(".") and _is_image(file, formats)]
    if not files:
        raise MediaError(f"{folder} holds no images; pass a folder of frames or a video file")
    stems = {file: (file.name if file.suffix[1:].isdigit() else file.stem).lower() for file in files}
    number = re.compile(f"({_INTEGER})" if _are_counters(list(stems.values())) else f"({_DECIMAL}|{_INTEGER})")

    def order(file: Path) -> tuple[list[Decimal | str], str]:
        parts = number.split(stems[file])
        return [Decimal(part.replace(",", ".")) if index % 2 else part for index, part in enumerate(parts)], file.name

    return sorted(files, key=order)


def _are_counters(stems: list[str]) -> bool:
    """In 1.9, 1.10, 1.11 the dot parts two counters: a fraction ends in 0 only when all are padded to one width."""
    for column in zip(*(re.findall(_DECIMAL, stem) for stem in stems), strict=False):
        tails = {re.split("[.,]", number)[1] for number in column}
        long = [tail for tail in tails if len(tail) > 1]
        padded = len(set(map(len, tails))) == 1 or any(tail.startswith("0") for tail in long)
        if not padded and any(tail.endswith("0") for tail in long):
            return True
    return False


def _is_image(file: Path, formats: dict[str, str]) -> bool:
    if file.is_dir():
        return False
    if (suffix := file.suffix.lower()) in formats:
        return formats[suffix] not in _NO_PICTURES
    if suffix in _OTHER_PICTURES:
        return True
    if kind := mimetypes.guess_type(file.name)[0]:
        return kind.startswith("image/")
    if not file.is_file():
        return False
    try:
        with Image.open(file) as image:
            return image.format not in _NO_PICTURES
    except UnidentifiedImageError:
        return False
