"""A folder of images as a video."""

import re
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import Image, ImageOps

from vlkernels.video.video import Choose, Outline, Resize, Video, describe, frame_buffer

_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")


def _frame_files(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]
    if not files:
        raise ValueError(f"{folder} holds no images ({', '.join(_SUFFIXES)}); pass a folder of frames or a video file")
    return sorted(files, key=_natural_order)


def probe_folder(folder: Path, fps: float) -> Outline:
    files = _frame_files(folder)
    return Outline(_open(files[0]).size[::-1], [number / fps for number in range(len(files))], fps)


def read_folder(folder: Path, choose: Choose, resize: Resize | None, fps: float) -> Video:
    import torch

    files = _frame_files(folder)
    numbers, (height, width) = choose(probe_folder(folder, fps))

    original = _open(files[0]).size
    frames = frame_buffer(len(numbers), height, width, folder)
    for frame, number in zip(frames, numbers, strict=True):
        image = _open(files[number])
        if image.size != original:
            raise ValueError(
                f"{files[number]} is {image.width}x{image.height}, but {files[0].name} is {original[0]}x{original[1]}; "
                "keep only one clip's frames in the folder"
            )
        rgb = np.array(image if resize else image.resize((width, height), Image.Resampling.BICUBIC))
        pixels = rearrange(torch.from_numpy(rgb), "h w c -> c h w")
        frame.copy_(resize(pixels[None], (height, width))[0] if resize else pixels)
    timestamps = [number / fps for number in numbers]
    return Video(frames, timestamps, describe(frames, list(numbers), timestamps, len(files), fps))


def _natural_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", file.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name


def _open(file: Path) -> Image.Image:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow would clip these to white, not scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as an image ({error}); replace or remove it") from error
