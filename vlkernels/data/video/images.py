"""Images as RGB, through Pillow, and a sequence of them as a video."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from einops import rearrange
from PIL import Image, ImageOps

from vlkernels.data.video.sources import FileSource, MediaError, file_of, is_file
from vlkernels.data.video.video import Choose, Outline, Resize, Video, gather

if TYPE_CHECKING:
    from torch import Tensor

_CHANNELS = (1, 3, 4)


def probe_images(images: Sequence[object], fps: float) -> Outline:
    size = read_image(images[0], "frame 0").size[::-1]
    return Outline(size, (np.arange(len(images)) / fps).tolist(), fps, len(images) / fps)


def read_images(images: Sequence[object], choose: Choose, resize: Resize | None, fps: float) -> Video:
    clip = probe_images(images, fps)
    numbers, size = choose(clip)

    def read(number: int) -> Tensor:
        image = read_image(images[number], f"frame {number}")
        if image.size[::-1] != clip.size and choose(replace(clip, size=image.size[::-1]))[1] != size:
            raise MediaError(
                f"{_name(images[number], f'frame {number}')} is {image.width}x{image.height}, but "
                f"{_name(images[0], 'frame 0')} is {clip.size[1]}x{clip.size[0]}; pass the frames of one clip "
                "only, or give their part a resized_height and a resized_width"
            )
        return channels_first(image if resize else image.resize(size[::-1], Image.Resampling.BICUBIC))

    return gather(clip, numbers, size, ((number, read(number)) for number in sorted(set(numbers))), resize)


def channels_first(image: Image.Image) -> Tensor:
    import torch

    return rearrange(torch.from_numpy(np.array(image)), "h w c -> c h w")


def read_image(source: object, name: str) -> Image.Image:
    """Read a file, a Pillow image or an array as upright 8-bit RGB. Errors call one without a path `name`."""
    if isinstance(source, Mapping):  # a frame as `datasets` stores it
        source = source.get("bytes") or source.get("path")
    name = _name(source, name)
    if isinstance(source, Image.Image):
        return _rgb(source, name)
    if not is_file(source):
        return _rgb(_from_array(source, name), name)
    with opened_image(source, name) as stored:
        return _rgb(stored, name)


@contextmanager
def opened_image(source: FileSource, name: str) -> Iterator[Image.Image]:
    """Open an image file. Pillow decodes it only when it is used, so damage may show anywhere in the block."""
    file, name = file_of(source, "image"), _name(source, name)
    try:
        with file.reading() as stream, Image.open(stream) as stored:
            yield stored
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise MediaError(f"{name} cannot be read as an image ({error}); convert, replace or remove it") from error


def _name(source: object, otherwise: str) -> str:
    is_path = hasattr(source, "__fspath__") or (isinstance(source, str) and not source.startswith("data:"))
    return str(source) if is_path else otherwise


def _from_array(source: object, name: str) -> Image.Image:
    if not (hasattr(source, "shape") and hasattr(source, "dtype")):
        raise TypeError(f"{name} must be a path, bytes, a Pillow image or an array, got {type(source).__name__}")
    if not str(source.dtype).endswith("uint8"):
        raise TypeError(f"{name} holds {source.dtype} values, whose range is unknown; scale them to 0-255, as uint8")
    pixels = np.asarray(source.cpu() if hasattr(source, "cpu") else source)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not pixels.size or (pixels.shape[0] in _CHANNELS) == (pixels.shape[2] in _CHANNELS):
        raise ValueError(
            f"{name} has shape {tuple(source.shape)}, whose channels cannot be told; "
            "pass [height, width, 3] or [3, height, width]"
        )
    pixels = rearrange(pixels, "c h w -> h w c") if pixels.shape[0] in _CHANNELS else pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _rgb(stored: Image.Image, name: str) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them
        sixteen_bits = image.mode.startswith("I;16") or stored.format in ("PNG", "PPM")
        image = Image.fromarray(_eight_bits(np.asarray(image), sixteen_bits, name))
    if image.has_transparency_data:  # the colour under a transparent pixel is usually black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(pixels: np.ndarray, sixteen_bits: bool, name: str) -> np.ndarray:
    low, high, is_float = pixels.min(), pixels.max(), pixels.dtype.kind == "f"
    if low >= 0 and is_float and high <= 1:
        return (pixels * 255).round().astype(np.uint8)
    if low >= 0 and not is_float and high < 2**16 and (sixteen_bits or high > 255):
        if 0 < high < 256:
            raise MediaError(f"{name} has 16 bits but no value over {high}, so it would be black; save it with 8 bits")
        return (pixels >> 8).astype(np.uint8)
    if low >= 0 and high <= 255 and (high > 16 or not is_float):  # a float a little over 1 is a highlight
        return pixels.round().astype(np.uint8)
    raise MediaError(f"{name} holds values from {low:g} to {high:g}, so its white is unknown; save it with 8 bits")
