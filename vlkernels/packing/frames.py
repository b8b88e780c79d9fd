"""Videos' and images' pixels while they are still uint8."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from vlkernels.ops.pack_frames import PATCH, pack_frames


class Frames(Tensor):
    """uint8 [frames, 3, height, width] that stands in for `pixel_values_videos`, and knows its normalisation.

    Several clips, whose sizes may differ, are held end to end in rows one patch wide. An image is a clip of one frame.

    The packed path expands it a chunk at a time. Casting it to a float dtype, which is the first thing that the
    stock model does, expands all of it, so a prompt that holds one is right for an unpatched model too. Moving or
    copying it keeps it what it is; any other operation gives a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    normalisation: dict[str, tuple[float, ...]]
    patch: int = PATCH  # the pixels along a patch's side
    shapes: tuple[tuple[int, ...], ...] = ()  # of each clip, if there are several
    metadata: tuple[dict[str, Any], ...] = ()  # of each video, for an engine that writes the timestamps itself

    @classmethod
    def of(cls, pixels: Tensor, mean: Sequence[float], std: Sequence[float], patch: int = PATCH) -> "Frames":
        frames = pixels.as_subclass(cls)
        frames.normalisation, frames.patch = {"mean": tuple(mean), "std": tuple(std)}, patch
        return frames

    @classmethod
    def joined(
        cls, clips: Sequence[Tensor], mean: Sequence[float], std: Sequence[float], patch: int = PATCH
    ) -> "Frames":
        if len(clips) == 1:
            return cls.of(clips[0], mean, std, patch)
        frames = cls.of(torch.cat([clip.reshape(-1, patch) for clip in clips]), mean, std, patch)
        frames.shapes = tuple(tuple(clip.shape) for clip in clips)
        return frames

    def clips(self) -> list["Frames"]:
        if not self.shapes:
            return [self]
        parts = zip(Tensor.split(self, [prod(shape) // self.patch for shape in self.shapes]), self.shapes, strict=True)
        return [Frames.of(part.view(shape), **self.normalisation, patch=self.patch) for part, shape in parts]

    def patch_rows(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn some of these frames into patches of any float dtype. Wider ones are the processor's fp32, cast."""
        narrow = torch.float32 if dtype == torch.float64 else dtype
        return pack_frames(pixels, narrow, **self.normalisation, patch_size=self.patch).to(dtype)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        wanted = Tensor.to(self[:0], *args, **kwargs)
        moved = Tensor.to(self, wanted.device)
        if wanted.is_floating_point():
            rows = [self.patch_rows(clip, wanted.dtype) for clip in self._like(moved).clips()]
            return torch.cat(rows) if self.shapes else rows[0]
        return self._like(moved) if wanted.dtype == torch.uint8 else moved.to(wanted.dtype)

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.to(dtype) if isinstance(dtype, torch.dtype) else Tensor.type(self, dtype, *args, **kwargs)

    def split(self, sizes: Any, dim: int = 0) -> Any:
        """Split as a tensor does, but by patches where `generate` cuts the pixels to repeat them."""
        by_rows = isinstance(sizes, list | tuple) and dim == 0 and sum(sizes) != len(self)
        return Tensor.split(self.to(torch.float32) if by_rows else self, sizes, dim)

    def cpu(self, *args: object, **kwargs: object) -> Tensor:
        return self.to("cpu")

    def cuda(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._like(Tensor.cuda(self, *args, **kwargs))

    def pin_memory(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._like(Tensor.pin_memory(self, *args, **kwargs))

    def clone(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._like(Tensor.clone(self, *args, **kwargs))

    def detach(self) -> Tensor:
        return self._like(Tensor.detach(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def _like(self, pixels: Tensor) -> "Frames":
        if pixels is self:
            return self
        frames = Frames.of(pixels, **self.normalisation, patch=self.patch)
        frames.shapes, frames.metadata = self.shapes, self.metadata
        return frames
