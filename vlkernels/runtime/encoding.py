"""`encode_prompt`, but for the driver's call of the tower."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
import torch

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip, ClipSet, read_media
from vlkernels.packing.encoded import EncodedPixels, Features
from vlkernels.packing.media_prompts import media_in
from vlkernels.packing.pack import Pack
from vlkernels.runtime.inputs import Warn, pack_batch
from vlkernels.runtime.scoring import Packer


def prompt_packer(prompt: Any) -> Packer:
    """A pack of the prompt that asks for no score. Its partition says where each frame pair is best kept."""

    def pack(architecture: Architecture, ranks: int, warn: Warn) -> tuple[Pack, Ints, Ints]:
        check_prompt(prompt)
        nothing = np.empty((0, 0), dtype=np.int64)
        return pack_batch(prompt, architecture, ranks, warn).pack, nothing, nothing

    return pack


def check_prompt(prompt: Any) -> None:
    if not isinstance(prompt, Mapping) or "input_ids" not in prompt:
        raise TypeError(
            f"prompt must be one processor output, video_prompt or chat_prompt, got {type(prompt).__name__}; "
            "call encode_prompt once for each prompt"
        )


def with_features(prompt: Any, clips: ClipSet, features: Mapping[Clip, Features], device: torch.device) -> Any:
    """A shallow copy of the prompt, with features in place of its pixels. Pixels that are trained stay."""
    if clips.geometry is None:
        return _generic_with_features(prompt, features, device)
    changes = {}
    for name, media in zip(("pixel_values", "pixel_values_videos"), read_media(prompt, clips.geometry), strict=True):
        if media and not any(clip.pixels.requires_grad for clip in media):
            changes[name] = EncodedPixels.of([features[clips.first_like(clip)].to(device) for clip in media], device)
    if not changes:
        return prompt
    encoded = copy(prompt) if hasattr(prompt, "update") else dict(prompt)
    encoded.update(changes)
    return encoded


def _generic_with_features(prompt: Any, features: Mapping[Clip, Features], device: torch.device) -> Any:
    """All that the processor said of the media gives way to one entry with their features."""
    if not features or any(clip.pixels.requires_grad for clip in features):
        return prompt
    media = media_in(prompt)
    rest = {name: value for name, value in prompt.items() if name not in media}
    return type(prompt)(
        rest | {"pixel_values": EncodedPixels.of([one.to(device) for one in features.values()], device)}
    )
