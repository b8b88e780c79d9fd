"""Clips that a frozen tower has already encoded, and the tensor in which a prompt carries them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from vlkernels.layout.spans import Ints


@dataclass(frozen=True)
class Origin:
    """The tower that made some features, as it was then."""

    tower: bytes  # tells the module from every other, even from a copy
    state: bytes  # a digest of its weights, its adapters' switches and its modules' settings
    ranks: tuple[int, ...]  # this one, and then all that shared the frames; empty for one by itself
    precision: str  # the dtypes that it computed in


@dataclass(frozen=True)
class Features:
    """The part of one clip's features that one rank holds."""

    grid: tuple[int, int, int]
    fingerprint: bytes  # of the pixels
    origin: Origin
    encoders: Ints  # [frame pairs] the rank that holds each
    levels: tuple[Tensor, ...]  # for this rank's pairs, the features and then each DeepStack level
    # In the place of the pixels. Clips in the same memory are known to be one, even when tracing.
    nothing: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8, device="cpu"))

    def to(self, device: torch.device | str, copy: bool = False) -> "Features":
        return replace(self, levels=tuple(level.detach().to(device, copy=copy) for level in self.levels))


class EncodedPixels(Tensor):
    """An empty tensor that stands in for `pixel_values` or `pixel_values_videos`, with its clips' features.

    Moving, copying or concatenating it keeps it what it is. It is uint8, so that no wrapper casts it.
    """

    clips: tuple[Features, ...]

    @classmethod
    def of(cls, clips: Sequence[Features], device: torch.device) -> "EncodedPixels":
        encoded = torch.empty(0, dtype=torch.uint8, device=device).as_subclass(cls)
        encoded.clips = tuple(clips)
        return encoded

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.cat, torch.concat):
                if not all(isinstance(part, cls) for part in args[0]):
                    raise ValueError("a batch cannot mix encoded prompts with others; encode all of them, or none")
                return cls.of([clip for part in args[0] for clip in part.clips], args[0][0].device)
            if func in _KEEPING:
                result, before = func(*args, **(kwargs or {})), args[0]
                if not isinstance(result, Tensor):  # `type()` without an argument
                    return result
                if result.dtype == torch.uint8:
                    return cls.of([clip.to(result.device) for clip in before.clips], result.device)
            if func in _KEEPING or func in _READING:
                raise ValueError(NO_PIXELS)
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()  # nothing writes to features

    def __reduce_ex__(self, protocol: object) -> Any:
        return EncodedPixels.of, (self.clips, self.device)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"EncodedPixels(grids={[clip.grid for clip in self.clips]})"


NO_PIXELS = (
    "this prompt comes from encode_prompt and has no pixels, so only the packed path of the model that encoded it can "
    "run it; for generate, an engine or an unpatched model, pass the prompt as it was before"
)
_KEEPING = {getattr(Tensor, name) for name in ("to", "type", "cpu", "cuda", "clone", "detach", "contiguous")}
_KEEPING |= {Tensor.pin_memory, Tensor.float, Tensor.half, Tensor.bfloat16}
_READING = {Tensor.view, Tensor.reshape, Tensor.split, torch.split, Tensor.repeat, Tensor.repeat_interleave}
