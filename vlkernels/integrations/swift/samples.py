"""ms-swift's samples as token ids and shared clips, with each distinct video decoded and preprocessed once."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch

from vlkernels.integrations.hf.inputs import geometry_of
from vlkernels.layout.spans import Ints
from vlkernels.packing.clips import Clip, read_clips, read_integers

_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Sample:
    ids: Ints
    types: Ints  # 1 on image placeholders, 2 on video ones
    scored: Ints  # the places of the tokens that the loss covers
    images: list[Clip]
    videos: list[Clip]


@contextmanager
def replaced(holder: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    vars(holder).update(values)
    try:
        yield
    finally:
        vars(holder).update(before)


class Media:
    """The videos and images of one generation batch. Only the clips that its samples hold outlive it."""

    def __init__(self, template: Any, dtype: torch.dtype) -> None:
        self.template = copy(template)  # the engine has a copy of its own
        self.template.max_length = None
        self.template.processor = _ProcessorOnce(template.processor, dtype)
        self._geometry, self._dtype = geometry_of(template.config.vision_config), dtype
        self._decoded: dict[bytes, Any] = {}
        self._clips: dict[bytes, list[Clip]] = {}
        self._lock = Lock()  # the engine prepares its requests on many threads

    @contextmanager
    def decoding_once(self) -> Iterator[None]:
        """For the trainer and for a colocated engine, whose templates both decode through this function."""
        import qwen_vl_utils

        stock = qwen_vl_utils.fetch_video
        with replaced(qwen_vl_utils, fetch_video=lambda *args, **kwargs: self._decode(stock, *args, **kwargs)):
            yield

    def read(self, encoded: Mapping[str, Any]) -> Sample:
        ids, labels = np.array(encoded["input_ids"], dtype=np.int64), np.array(encoded["labels"])
        types = encoded.get("mm_token_type_ids")
        return Sample(
            ids,
            np.zeros_like(ids) if types is None else read_integers(types, "mm_token_type_ids").ravel(),
            np.flatnonzero(labels[1:] != _IGNORED_LABEL) + 1,
            self._read_clips(encoded, "pixel_values", "image_grid_thw"),
            self._read_clips(encoded, "pixel_values_videos", "video_grid_thw"),
        )

    def _decode(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key = hashlib.blake2b(pickle.dumps((args, sorted(kwargs.items())))).digest()
        with self._lock:
            if key not in self._decoded:
                self._decoded[key] = _as_bytes(fetch(*args, **kwargs))
        return _as_bytes(self._decoded[key])

    def _read_clips(self, encoded: Mapping[str, Any], pixels_name: str, grids_name: str) -> list[Clip]:
        pixels = encoded.get(pixels_name)
        pixels = None if pixels is None else _kept(pixels, self._dtype)
        clips = read_clips(pixels, encoded.get(grids_name), self._geometry, pixels_name, grids_name)
        return [self._first_like(clip) for clip in clips]

    def _first_like(self, clip: Clip) -> Clip:
        known = self._clips.setdefault(clip.fingerprint, [])
        if (first := next(filter(clip.same_as, known), None)) is None:
            known.append(first := clip)
        return first


class _ProcessorOnce:
    """A processor that answers from memory when it is given the same decoded videos again."""

    def __init__(self, processor: Any, dtype: torch.dtype) -> None:
        self._processor, self._dtype = processor, dtype
        self._outputs: dict[Any, tuple[Any, dict[str, Any]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)

    def __call__(self, *, videos: list[Any], **kwargs: Any) -> dict[str, Any]:
        key = (*map(id, videos), repr(kwargs))
        if key not in self._outputs:
            output = dict(self._processor(videos=videos, **kwargs))
            output["pixel_values_videos"] = _kept(output["pixel_values_videos"], self._dtype)
            self._outputs[key] = list(videos), output  # the videos are held, so that their ids stay theirs
        return dict(self._outputs[key][1])


def _kept(pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the dtype that the tower would cast them to, and fit for autograd: ms-swift encodes in inference mode."""
    with torch.inference_mode(False):
        return pixels.to(dtype, copy=pixels.is_inference())


def _as_bytes(decoded: Any) -> Any:
    """A copy of the metadata, and the frames in uint8. The template casts them so, and then gets the same tensor."""
    if isinstance(decoded, tuple):
        return tuple(map(_as_bytes, decoded))
    return decoded.to(torch.uint8) if isinstance(decoded, torch.Tensor) else deepcopy(decoded)
