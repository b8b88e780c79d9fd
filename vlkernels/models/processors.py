"""What the tuned families know about their processors. Unlike the registry itself, this imports torch."""

from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.layout.spans import Ints
from vlkernels.models import FAMILIES

_CONTEXT = 8  # tokens shown on each side of a difference


class Processing(Protocol):
    """A family's `processing` module."""

    TURN_MARK: str  # opens each turn of a templated chat
    TOKEN_SIDE: int  # the pixels along one side of a vision token
    HAS_CLIP_BUDGET: bool  # its limits on pixels are on all of a video's frames together, and not on each
    HAS_TIMESTAMPS: bool  # it dates each frame pair; otherwise it gives a video one rate

    def check_processor(self, processor: object, kind: str) -> None:
        """Raise TypeError for another family's processor, and ValueError if its settings are not the published ones."""

    def frame_size(
        self, processor: ProcessorMixin, frames: int, size: tuple[int, int], keep_size: bool
    ) -> tuple[int, int]:
        """Return the height and width that the processor gives to so many frames of this size."""

    def frame_areas(self, frames: int, least: float | None, most: float, has_total: bool) -> tuple[float, float]:
        """Complete the limits that a part's keys set on a frame's area, with the family's defaults for the others."""

    def set_defaults(
        self, videos: BaseVideoProcessor, frames: int | None, sample_fps: float | None, max_pixels: int | None
    ) -> None:
        """Make a video processor sample and size a file as `load_video` does with these options."""

    def media_prompt(
        self,
        processor: ProcessorMixin,
        text: str,
        videos: list[Tensor],
        metadata: list[dict[str, Any]],
        images: list[Tensor],
    ) -> BatchFeature:
        """Return the processor's output for uint8 pixels that have their final sizes, and leave those as they are."""

    def media_difference(self, trainer_ids: Ints, rollout_ids: Ints, processor: ProcessorMixin) -> str | None:
        """Say how the videos and images of two prompts differ, if they do and the processor is this family's."""

    def position_difference(self) -> str | None:
        """Say so if the installed Transformers gives a video other positions than the engines do."""


def _modules() -> list[Processing]:
    return [cast(Processing, import_module(family.processing)) for family in FAMILIES if family.processing]


def processing_of(processor: object, kind: str = "video") -> Processing:
    """Find the family that can leave this processor's videos or images as uint8, or raise why none can."""
    refusals = []
    for processing in _modules():
        try:
            processing.check_processor(processor, kind)
            return processing
        except TypeError as refusal:
            refusals.append(str(refusal))
    raise TypeError(", or ".join(refusals))


def keeps_frames(processor: object, kind: str = "video") -> bool:
    """Tell whether this is a tuned family's processor as published, whose videos or images can stay uint8."""
    try:
        processing_of(processor, kind)
    except (TypeError, ValueError):
        return False
    return True


def explain_difference(
    trainer_ids: Ints, rollout_ids: Ints, processor: ProcessorMixin | PreTrainedTokenizerBase
) -> str:
    """Say why two tokenisations of one prompt differ, and what to do about it."""
    short, long = sorted((trainer_ids, rollout_ids), key=len)
    if len(short) and (np.array_equal(short, long[: len(short)]) or np.array_equal(short, long[-len(short) :])):
        side = "trainer" if short is trainer_ids else "rollout"
        return f"the {side}'s ids are only a part of the other's; raise its length limit, and use one chat template"
    for processing in _modules():
        if difference := processing.media_difference(trainer_ids, rollout_ids, processor):
            return difference
    place = int(np.argmin(np.append(short == long[: len(short)], False)))
    window = slice(max(0, place - _CONTEXT), place + _CONTEXT)
    ours, theirs = (processor.decode(ids[window]) for ids in (trainer_ids, rollout_ids))
    return (
        f"the text differs from token {place}, with {ours!r} in the trainer and {theirs!r} in the rollout; "
        "use one chat template and one tokenizer"
    )
