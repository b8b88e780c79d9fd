"""How two prompts from Qwen3-VL's processor differ in their videos and images."""

import re
from dataclasses import dataclass

import numpy as np
from transformers import ProcessorMixin

from vlkernels.layout.spans import Ints
from vlkernels.models.differences import first_difference, run_lengths


@dataclass(frozen=True)
class _MediaSpans:
    """What the processor made of a prompt's videos and images."""

    pairs: list[int]  # placeholders in each frame pair
    images: list[int]  # placeholders in each image
    timestamps: list[str]
    marks: int  # vision starts and ends that enclose something other than one run of placeholders

    @classmethod
    def of(cls, ids: Ints, processor: ProcessorMixin) -> "_MediaSpans":
        pairs, images = (run_lengths(ids == token) for token in (processor.video_token_id, processor.image_token_id))
        is_mark = np.isin(ids, [processor.vision_start_token_id, processor.vision_end_token_id])
        text = processor.tokenizer.decode(ids[~np.isin(ids, [processor.video_token_id, processor.image_token_id])])
        timestamps = re.findall(r"<([\d.]+) seconds>" + re.escape(processor.vision_start_token), text)
        return cls(pairs, images, timestamps, int(is_mark.sum()) - 2 * (len(pairs) + len(images)))


def media_difference(trainer_ids: Ints, rollout_ids: Ints, processor: ProcessorMixin) -> str | None:
    if not hasattr(processor, "vision_start_token_id"):
        return None
    trainer, rollout = _MediaSpans.of(trainer_ids, processor), _MediaSpans.of(rollout_ids, processor)
    for side, one, other in (("rollout", rollout, trainer), ("trainer", trainer, rollout)):
        if _expanded_twice(one, other):
            return (
                f"the {side}'s ids were expanded twice; give it the prompt with one placeholder for each video or image"
            )
        if one.pairs and set(one.pairs) == {1} and not one.timestamps and other.timestamps:
            return f"the {side}'s placeholders were not expanded; pass the ids that the model ran, not the request's"
    if len(trainer.pairs) != len(rollout.pairs):
        return (
            f"the frame count differs, with {len(trainer.pairs)} frame pairs in the trainer and {len(rollout.pairs)} "
            "in the rollout; sample the frames once, and pass their metadata with do_sample_frames=False"
        )
    if (trainer.pairs, trainer.images) != (rollout.pairs, rollout.images):
        ours, theirs = first_difference([*trainer.pairs, *trainer.images, 0], [*rollout.pairs, *rollout.images, 0])
        return (
            f"the frame size differs, with {ours} tokens for a frame pair or image in the trainer and {theirs} in the "
            "rollout; give both the same pixel budget"
        )
    if trainer.timestamps != rollout.timestamps:
        our_time, their_time = first_difference([*trainer.timestamps, "no"], [*rollout.timestamps, "no"])
        return (
            f"the timestamps differ, first with {our_time} seconds in the trainer and {their_time} seconds in the "
            "rollout; give both the video's own fps and frames_indices"
        )
    if trainer.marks != rollout.marks:
        side = "trainer" if trainer.marks > rollout.marks else "rollout"
        return (
            f"the {side} keeps the outer vision tokens, a start and an end around the whole video, and the other "
            "drops them; use one transformers version for both, or build the request with video_request"
        )
    return None


def _expanded_twice(one: _MediaSpans, other: _MediaSpans) -> bool:
    """Expanding again puts a whole clip in the place of its first placeholder, so its times appear twice."""
    if set(one.timestamps) == set(other.timestamps) and len(one.timestamps) > len(other.timestamps):
        return one.timestamps[0] == one.timestamps[1]
    return any(big == 2 * size - 1 > size for big, size in zip(one.images, other.images, strict=False))
