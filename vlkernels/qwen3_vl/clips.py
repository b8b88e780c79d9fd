"""Images and videos as the tower sees them, with each distinct one kept once."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from vlkernels.host_data import has_values, to_device, to_numpy, upload
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.limits import MAX_FRAMES, check_token_count
from vlkernels.ops.pack_frames import PAIR, ROW_WIDTH, grid_of
from vlkernels.qwen3_vl.frames import Frames, expand

_SAMPLES = 1024  # pixels in a clip's fingerprint: several from each frame pair of a long video


@dataclass(frozen=True)
class Geometry:
    merge: int  # a token is merge x merge patches
    row_width: int  # values in one patch's row


class Clip:
    """One image or video. An image is a clip of one frame pair."""

    def __init__(self, grid: tuple[int, int, int], pixels: Tensor, fingerprint: bytes) -> None:
        self.grid = grid  # frame pairs, patch rows, patch columns
        self.pixels = pixels
        self.fingerprint = fingerprint
        self._version = _version_of(pixels)

    @property
    def pair_patches(self) -> int:
        return self.grid[1] * self.grid[2]

    def rows(self, first_pair: int, pairs: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """[patches, row width] of some frame pairs, moved to the device."""
        if _version_of(self.pixels) != self._version:
            raise RuntimeError(
                "the pixels were changed in place between forward and backward, which reads them again; "
                "leave them as they are until backward ends, or pass a copy"
            )
        per_pair = PAIR if isinstance(self.pixels, Frames) else self.pair_patches
        part = upload(self.pixels[first_pair * per_pair : (first_pair + pairs) * per_pair], device)
        return expand(part, dtype, self.pixels.normalisation) if isinstance(self.pixels, Frames) else part.to(dtype)

    def same_as(self, other: "Clip") -> bool:
        mine, theirs = self.pixels, other.pixels
        if self.grid != other.grid or (mine.dtype, mine.device) != (theirs.dtype, theirs.device):
            return False
        if mine.requires_grad or theirs.requires_grad:  # each copy is owed a gradient of its own
            return False
        if mine.untyped_storage() is theirs.untyped_storage() and _place_of(mine) == _place_of(theirs):
            return True
        with unset_fake_temporarily():
            return has_values(mine) and has_values(theirs) and torch.equal(mine, theirs)


class ClipSet:
    """Distinct clips. Their features are numbered end to end, in the order in which they were first added."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.clips: list[Clip] = []
        self._features = 0
        self._known: dict[bytes, list[tuple[Clip, int]]] = defaultdict(list)

    def add(self, clip: Clip) -> int:
        """The number of the clip's first feature."""
        candidates = self._known[clip.fingerprint]
        for known, first_feature in candidates:
            if clip.same_as(known):
                return first_feature
        candidates.append((clip, self._features))
        self.clips.append(clip)
        self._features += clip.grid[0] * clip.pair_patches // self.geometry.merge**2
        return candidates[-1][1]


def read_clips(pixels: Any, grids: Any, geometry: Geometry, pixels_name: str, grids_name: str) -> list[Clip]:
    """Cut a processor's patch rows into clips. The device is read twice, however many clips and frames there are."""
    if pixels is None and grids is None:
        return []
    if pixels is None or grids is None:
        given, missing = (grids_name, pixels_name) if pixels is None else (pixels_name, grids_name)
        raise ValueError(f"{given} was passed without {missing}; pass both, as the processor returns them")
    grids = _checked_grids(read_integers(grids, grids_name), geometry, grids_name)
    pixels = pixels if isinstance(pixels, Tensor) else torch.as_tensor(np.asarray(pixels))
    if isinstance(pixels, Frames):
        if len(clips := pixels.clips()) != len(grids):
            raise ValueError(
                f"{pixels_name} holds {len(clips)} clips and {grids_name} {len(grids)}; pass the prompt as it was made"
            )
        return [_frames_clip(clip, grid[None], geometry, grids_name) for clip, grid in zip(clips, grids, strict=True)]
    patches = grids.prod(axis=1)
    if pixels.shape != (patches.sum(), geometry.row_width):
        raise ValueError(
            f"{pixels_name} has shape {tuple(pixels.shape)}, but {grids_name} {grids.tolist()} gives "
            f"({patches.sum()}, {geometry.row_width}); pass the two from the same processor call"
        )
    with unset_fake_temporarily():
        parts = pixels.split(patches.tolist()) if len(grids) else ()
        samples = _sample_pixels(pixels, patches)
    return [Clip(tuple(grid), part, sample) for grid, part, sample in zip(grids.tolist(), parts, samples, strict=True)]


def _frames_clip(frames: Frames, grids: Ints, geometry: Geometry, grids_name: str) -> Clip:
    if grids.tolist() != [list(grid_of(frames))] or geometry.row_width != ROW_WIDTH:
        raise ValueError(
            f"frames of shape {tuple(frames.shape)} give the grid {grid_of(frames)} in rows of {ROW_WIDTH}, but "
            f"{grids_name} is {grids.tolist()} and the tower takes rows of {geometry.row_width}; "
            "pass video_prompt's result as it is"
        )
    with unset_fake_temporarily():
        (sample,) = _sample_pixels(frames, np.array([len(frames)]))
    return Clip(grid_of(frames), frames, sample + repr(frames.normalisation).encode())


def read_integers(values: Any, name: str) -> Ints:
    if isinstance(values, Tensor):
        if not has_values(values):
            raise ValueError(
                f"{name} has no values, but the pack is planned from them; pass a real tensor when tracing"
            )
        check_token_count(values.shape[-2:].numel())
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
    return grids


def _sample_pixels(pixels: Tensor, lengths: Ints) -> list[bytes]:
    """A few pixels from across each clip: equal clips give equal bytes, and different ones seldom do."""
    if not has_values(pixels):
        return [b""] * len(lengths)
    rows = offsets_of(lengths)[:-1, None] + np.arange(_SAMPLES) * lengths[:, None] // _SAMPLES
    within = np.unravel_index(np.arange(_SAMPLES) * 104_729 % pixels.shape[1:].numel(), pixels.shape[1:])
    picked = pixels.detach()[tuple(to_device(index, pixels.device) for index in (rows, *within))]
    return [sample.tobytes() for sample in to_numpy(picked.float())]


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
