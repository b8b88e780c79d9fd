"""Images and videos as the tower sees them, with each distinct one kept once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from math import inf, prod

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from vlkernels.layout.limits import MAX_FRAMES, check_token_count
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import has_values, to_numpy, upload
from vlkernels.ops.dtypes import dtype_name
from vlkernels.ops.pack_frames import PAIR, grid_of, row_width
from vlkernels.packing.architecture import Architecture, Geometry, PairSeconds
from vlkernels.packing.digests import Digests
from vlkernels.packing.encoded import NO_PIXELS, EncodedPixels, Features
from vlkernels.packing.frames import Frames

SECONDS = "second_per_grid_ts"
MEDIA_KEYS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw", SECONDS)  # of tuned families
CHANGED_PIXELS = (
    "the pixels were changed in place between forward and backward, which reads them again; "
    "leave them as they are until backward ends, or pass a copy"
)


class Clip:
    """One image or video. An image is a clip of one frame pair."""

    features: Features | None = None  # of a clip from `encode_prompt`, whose `pixels` are empty

    def __init__(self, grid: tuple[int, int, int], pixels: Tensor, digest: bytes | Callable[[], bytes]) -> None:
        self.grid = grid  # frame pairs, patch rows, patch columns
        self.pixels = pixels
        self._digest = digest
        self._version = _version_of(pixels)

    @cached_property
    def fingerprint(self) -> bytes:
        """A digest of all the pixels, which are read when it is first asked for."""
        return self._digest if isinstance(self._digest, bytes) else self._digest()

    @property
    def place(self) -> tuple[object, ...]:
        """A value that is equal for clips that are known to be one without reading their pixels."""
        return place_of(self.pixels)

    @property
    def form(self) -> tuple[object, ...]:
        """All that two clips must have in common, beside their pixels' values, to be one."""
        pixels, origin = self.pixels, self.features and self.features.origin
        return self.grid, pixels.dtype, pixels.device, repr(getattr(pixels, "normalisation", None)), origin

    @property
    def pair_patches(self) -> int:
        return self.grid[1] * self.grid[2]

    def rows(self, first_pair: int, pairs: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the pixels of some frame pairs, [patches, values], on the device."""
        if self.features:
            raise ValueError(NO_PIXELS)
        if _version_of(self.pixels) != self._version:
            raise RuntimeError(CHANGED_PIXELS)
        per_pair = PAIR if isinstance(self.pixels, Frames) else self.pair_patches
        part = upload(self.pixels[first_pair * per_pair : (first_pair + pairs) * per_pair], device)
        return self.pixels.patch_rows(part, dtype) if isinstance(self.pixels, Frames) else part.to(dtype)

    def same_as(self, other: "Clip") -> bool:
        """Compare all the pixels, unless they are in the same memory."""
        mine, theirs = self.pixels, other.pixels
        if self.grid != other.grid or (mine.dtype, mine.device) != (theirs.dtype, theirs.device):
            return False
        if mine.requires_grad or theirs.requires_grad:  # each copy needs a gradient of its own
            return False
        if self.place == other.place:
            return True
        with unset_fake_temporarily():
            return has_values(mine) and has_values(theirs) and torch.equal(mine, theirs)


class ClipSet:
    """Distinct clips. Their features are numbered end to end, in the order in which they were first added."""

    def __init__(self, geometry: Geometry | None) -> None:
        self.geometry, self.merge = geometry, geometry.merge if geometry else 1
        self.clips: list[Clip] = []
        self._features = 0
        self._by_place: dict[tuple[object, ...], Clip] = {}
        self._by_digest: dict[tuple[object, ...], Clip] = {}
        self.first_features: dict[Clip, int] = {}

    def first_like(self, clip: Clip, guess: Clip | None = None) -> Clip:
        """Return the earliest clip with these pixels. Pixels that come again in the same memory are not read again.

        `guess` is an earlier result that is compared first, which saves the digest if it is right.
        """
        if clip.pixels.requires_grad:  # each copy needs a gradient of its own
            return clip
        form = clip.form
        place = form, clip.place
        if place in self._by_place:
            return self._by_place[place]
        is_comparable = guess and guess.form == form and not (guess.features or guess.pixels.requires_grad)
        if guess and is_comparable and clip.same_as(guess):
            return guess
        known = self._by_digest.setdefault((form, clip.fingerprint), clip)
        if known is not clip and clip.same_as(known):
            return known
        self._by_place[place] = clip  # held, so that the storage's id stays its own
        return clip

    def add(self, clip: Clip) -> int:
        """Add the clip unless an equal one is there, and return the number of its first feature."""
        clip = self.first_like(clip)
        if clip not in self.first_features:
            self.first_features[clip] = self._features
            self.clips.append(clip)
            self._features += clip.grid[0] * clip.pair_patches // self.merge**2
        return self.first_features[clip]


def read_clips(
    pixels: object, grid_values: object, geometry: Geometry | None, pixels_name: str, grids_name: str
) -> list[Clip]:
    """Cut a processor's patch rows into clips. The device is read once for the grids, and once for all digests.

    `pixels` may also be a list with each clip's own.
    """
    if pixels is None and grid_values is None:
        return []
    if geometry is None:
        raise ValueError(
            f"{grids_name if pixels is None else pixels_name} was passed, but this model has no vision tower and reads "
            "only text; pass the tokenizer's output, or use a vision model"
        )
    if pixels is None or grid_values is None:
        given, missing = (grids_name, pixels_name) if pixels is None else (pixels_name, grids_name)
        raise ValueError(f"{given} was passed without {missing}; pass both, as the processor returns them")
    grids = _checked_grids(read_integers(grid_values, grids_name), geometry, grids_name)
    if isinstance(pixels, list | tuple) and len(pixels) == len(grids) and all(map(_is_clip, pixels)):
        names = pixels_name, grids_name
        return [read_clips(part, grid[None], geometry, *names)[0] for part, grid in zip(pixels, grids, strict=True)]
    pixels = pixels if isinstance(pixels, Tensor) else torch.as_tensor(np.asarray(pixels))
    if isinstance(pixels, EncodedPixels):
        if grids.tolist() != (encoded := [list(features.grid) for features in pixels.clips]):
            raise ValueError(
                f"{pixels_name} was encoded with the grids {encoded}, but {grids_name} is {grids.tolist()}; "
                "pass encode_prompt's result as it is"
            )
        return [_encoded_clip(features) for features in pixels.clips]
    if isinstance(pixels, Frames):
        if len(clips := pixels.clips()) != len(grids):
            raise ValueError(
                f"{pixels_name} holds {len(clips)} clips and {grids_name} {len(grids)}; pass the prompt as it was made"
            )
        return [_frames_clip(clip, grid[None], geometry, grids_name) for clip, grid in zip(clips, grids, strict=True)]
    if pixels.ndim == 4 and pixels.shape[3] == geometry.row_width:  # from Frames, as `generate` repeats them for beams
        pixels = pixels.flatten(0, 2)
    patches = grids.prod(axis=1)
    if pixels.shape != (patches.sum(), geometry.row_width):
        raise ValueError(
            f"{pixels_name} has shape {tuple(pixels.shape)}, but {grids_name} {grids.tolist()} gives "
            f"({patches.sum()}, {geometry.row_width}); pass the two from the same processor call"
        )
    with unset_fake_temporarily():
        parts = pixels.split(patches.tolist()) if len(grids) else ()
    digests = Digests(pixels, patches.tolist())
    return [Clip(tuple(grid), parts[index], partial(digests.of, index)) for index, grid in enumerate(grids.tolist())]


def _is_clip(pixels: object) -> bool:
    return isinstance(pixels, EncodedPixels) or (isinstance(pixels, Tensor) and pixels.ndim > 1)


def read_media(inputs: Mapping[str, object], geometry: Geometry | None) -> tuple[list[Clip], list[Clip]]:
    """Return the images and the videos of a processor's output."""
    names = ("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")
    images, videos = (read_clips(inputs.get(rows), inputs.get(grids), geometry, rows, grids) for rows, grids in names)
    return images, videos


def read_seconds(inputs: Mapping[str, object], videos: int, architecture: Architecture) -> list[PairSeconds]:
    """Return the seconds of each video's frame pairs, for a model with a time axis. The stock default is 1."""
    if architecture.time_axis is None or not videos:
        return []
    if (given := inputs.get(SECONDS)) is None:
        return [PairSeconds(1)] * videos
    seconds = _flat_seconds(given)
    if len(seconds) != videos or not all(0 <= one.value < inf for one in seconds):
        raise ValueError(
            f"{SECONDS} must hold a time in seconds for each of the {videos} videos, got "
            f"{[one.value for one in seconds]}; pass the processor's, in the order of video_grid_thw"
        )
    return seconds


def as_given(seconds: PairSeconds) -> float | Tensor:
    """Undo `read_seconds` for one video."""
    value, dtype = seconds
    return value if dtype is None else torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")


def _flat_seconds(values: object) -> list[PairSeconds]:
    if isinstance(values, list | tuple):
        return [seconds for part in values for seconds in _flat_seconds(part)]
    if not isinstance(values, Tensor):
        return [PairSeconds(value) for value in np.asarray(values, dtype=float).ravel().tolist()]
    if not has_values(values):
        raise ValueError(f"{SECONDS} has no values, but the pack is planned from them; pass a real tensor when tracing")
    with unset_fake_temporarily():
        return [PairSeconds(value, dtype_name(values.dtype)) for value in values.flatten().tolist()]


def _encoded_clip(features: Features) -> Clip:
    clip = Clip(features.grid, features.nothing, features.fingerprint)
    clip.features = features
    return clip


def _frames_clip(frames: Frames, grids: Ints, geometry: Geometry, grids_name: str) -> Clip:
    grid, width = grid_of(frames, frames.patch), row_width(frames.patch)
    if grids.tolist() != [list(grid)] or geometry.row_width != width:
        raise ValueError(
            f"frames of shape {tuple(frames.shape)} give the grid {grid} in rows of {width}, but "
            f"{grids_name} is {grids.tolist()} and the tower takes rows of {geometry.row_width}; "
            "pass video_prompt's result as it is"
        )
    return Clip(grid, frames, partial(Digests(frames, [len(frames)], repr(frames.normalisation).encode()).of, 0))


def count_tokens(values: object) -> int:
    """Count the values without copying them. Positions with 3 or 4 axes count once for each token."""
    if (shape := getattr(values, "shape", None)) is not None:
        return prod(shape) // (max(1, min(4, shape[0])) if len(shape) > 2 else 1)
    if not isinstance(values, Sequence) or isinstance(values, str):
        return 1
    return len(values) if not values or isinstance(values[0], int) else sum(map(count_tokens, values))


def read_integers(values: object, name: str) -> Ints:
    """Copy a tensor, an array or a list of whole numbers into an int64 array."""
    check_token_count(count_tokens(values))
    if isinstance(values, Tensor):
        if not has_values(values):
            raise ValueError(
                f"{name} has no values, but the pack is planned from them; pass a real tensor when tracing"
            )
        values = to_numpy(values.float() if values.dtype == torch.bfloat16 else values)  # numpy has no bfloat16
    array = np.asarray(values)
    if array.dtype.kind not in "iubf" or (array.dtype.kind == "f" and (array != array.round()).any()):
        raise TypeError(f"{name} must hold integers, got {array.dtype} values")
    return array.astype(np.int64)


def _checked_grids(grids: Ints, geometry: Geometry, name: str) -> Ints:
    if grids.ndim != 2 or grids.shape[1] != 3:
        raise ValueError(f"{name} must have one (frame pairs, rows, columns) row per clip, got shape {grids.shape}")
    for grid in grids.tolist():
        if min(grid) < 1 or grid[1] % geometry.merge or grid[2] % geometry.merge:
            raise ValueError(
                f"{name} holds {tuple(grid)}; sizes must be positive, rows and columns multiples of {geometry.merge}"
            )
        if 2 * grid[0] > MAX_FRAMES:
            raise ValueError(f"{name} holds {2 * grid[0]:,} frames, over the limit of {MAX_FRAMES:,}; sample fewer")
    check_token_count(sum(map(prod, grids.tolist())) // geometry.merge**2)
    return grids


def kept_pixels(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast float pixels as the tower would, and make them fit for autograd: a trainer may read in inference mode."""
    with torch.inference_mode(False):
        return pixels.to(dtype, copy=pixels.is_inference())


def place_of(tensor: Tensor) -> tuple[object, ...]:
    """Identify the memory that a tensor views, and how often it has been written to."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), _version_of(tensor)


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
