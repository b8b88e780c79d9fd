"""`encode_prompt`, on any backend."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch

from vlkernels.backends.protocol import ModelBackend
from vlkernels.packing.clips import Clip, ClipSet, read_media
from vlkernels.packing.encoded import EncodedPixels, Features
from vlkernels.packing.media_prompts import media_in
from vlkernels.packing.pack import Pack
from vlkernels.packing.reading import Inputs, pack_batch
from vlkernels.runtime.tower_code import why_unrepeatable
from vlkernels.runtime.tower_state import is_frozen


@torch.no_grad()
def encode_prompt(backend: ModelBackend, prompt: Inputs) -> Inputs:
    tower = backend.tower
    if tower is None or not is_frozen(tower) or why_unrepeatable(tower, trust_new_hooks=True):
        _check_prompt(prompt)
        return prompt

    def pack() -> Pack:  # its partition says where each frame pair is best kept
        _check_prompt(prompt)
        return pack_batch(prompt, backend.architecture, backend.ranks, backend.warn).pack

    # This runs even for a prompt of text: under FSDP this rank must gather the weights with those that have frames.
    job, features = backend.encode(pack)
    torch.clear_autocast_cache()  # a training call in the same autocast block must not get casts without a gradient
    if why_unrepeatable(tower):  # a hook has just been seen to change something
        return prompt
    if backend.architecture.is_generic:
        return _with_one_entry(prompt, features, job.shard.device)
    return _with_features(prompt, job.request.pack.clips, features, job.shard.device)


def _check_prompt(prompt: object) -> None:
    if not isinstance(prompt, Mapping) or "input_ids" not in prompt:
        raise TypeError(
            f"prompt must be one processor output, video_prompt or chat_prompt, got {type(prompt).__name__}; "
            "call encode_prompt once for each prompt"
        )


def _with_features(prompt: Inputs, clips: ClipSet, features: Mapping[Clip, Features], device: torch.device) -> Inputs:
    """Return a shallow copy of the prompt, with features in place of its pixels. Pixels that are trained stay."""
    changes = {}
    for name, media in zip(("pixel_values", "pixel_values_videos"), read_media(prompt, clips.geometry), strict=True):
        if media and not any(clip.pixels.requires_grad for clip in media):
            changes[name] = EncodedPixels.of([features[clips.first_like(clip)].to(device) for clip in media], device)
    if not changes:
        return prompt
    encoded: Any = copy(prompt) if hasattr(prompt, "update") else dict(prompt)
    encoded.update(changes)
    return encoded


def _with_one_entry(prompt: Inputs, features: Mapping[Clip, Features], device: torch.device) -> Inputs:
    """Replace all that a generic model's processor said of the media by one entry with their features."""
    if not features or any(clip.pixels.requires_grad for clip in features):
        return prompt
    media = media_in(prompt)
    kind: Any = type(prompt)
    rest = {name: value for name, value in prompt.items() if name not in media}
    pixels = EncodedPixels.of([one.to(device) for one in features.values()], device)
    return kind(rest | {"pixel_values": pixels})
