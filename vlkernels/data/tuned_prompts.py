"""Prompts from a tuned family's processor. Videos and images are read and sized here, and their pixels stay uint8."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from vlkernels.data import chat_parts as parts
from vlkernels.data.chat_parts import ANY_AREA, SIZE_KEYS, Chat, Part, Size, VideoPart, Videos
from vlkernels.data.video.frame_choice import fitted_size
from vlkernels.data.video.images import channels_first, read_image
from vlkernels.data.video.loading import read_clip
from vlkernels.data.video.video import Outline, Video
from vlkernels.models.processors import processing_of
from vlkernels.models.sizes import rounded_size


def chat_prompt(
    processor: ProcessorMixin, chat: Chat, template: Mapping[str, object], keep_size: bool, known: Videos
) -> BatchFeature:
    text = processor.apply_chat_template(chat.messages, tokenize=False, **template)
    parts.check_text(text, processor)
    for kind, listed in chat.media.items():
        if (count := text.count(token := getattr(processor, f"{kind}_token"))) != len(listed):
            raise ValueError(
                f"the messages hold {len(listed)} {kind} parts, but the templated chat has {count} {token}; "
                "remove that token from the text, and keep media out of roles whose template drops them, such as system"
            )
    videos = [parts.read_once(part, known, partial(_video, processor, part, keep_size)) for part in chat.media["video"]]
    return _prompt(processor, text, videos, [_image(processor, part, keep_size) for part in chat.media["image"]])


def video_prompt(processor: ProcessorMixin, text: str, video: Video, keep_size: bool) -> BatchFeature:
    """Build the prompt from a bare question, or from a templated chat with one video placeholder."""
    parts.check_text(text, processor)
    if processor.video_token not in text and processing_of(processor).TURN_MARK not in text:
        text = parts.chat_text(processor, text)
    if (count := text.count(processor.video_token)) != 1 or processor.image_token in text:
        raise ValueError(
            f"text holds {count} {processor.video_token} and {text.count(processor.image_token)} "
            f"{processor.image_token}, but must hold one video and no image; use chat_prompt for more"
        )
    if processing_of(processor).HAS_CLIP_BUDGET:
        return _prompt(processor, text, [_within_budget(processor, video, keep_size)], [])
    return _prompt(processor, text, [_video(processor, {"source": video}, keep_size)], [])


def _prompt(processor: ProcessorMixin, text: str, videos: list[Video], images: list[Tensor]) -> BatchFeature:
    metadata = [video.processor_inputs()["video_metadata"][0] for video in videos]
    return processing_of(processor).media_prompt(processor, text, [video.frames for video in videos], metadata, images)


def _image(processor: ProcessorMixin, part: Part, keep_size: bool) -> Tensor:
    pixels, limits = channels_first(read_image(part["source"], "an image"))[None], processor.image_processor.size
    least, most = (1, ANY_AREA) if keep_size else (limits["shortest_edge"], limits["longest_edge"])
    size = parts.asked_size(part, (pixels.shape[2], pixels.shape[3]), least, most, processing_of(processor).TOKEN_SIDE)
    return parts.resized(pixels.contiguous(), size, processor.video_processor)


def _video(processor: ProcessorMixin, part: Part, keep_size: bool) -> Video:
    settings, processing = processor.video_processor, processing_of(processor)
    clip, side = VideoPart.of(part, settings), processing.TOKEN_SIDE
    if not processing.HAS_CLIP_BUDGET and isinstance(clip.source, Video) and clip.source.max_pixels is not None:
        part = {"max_pixels": clip.source.max_pixels} | part
    is_limited = bool(part.keys() & set(SIZE_KEYS))
    has_own_budget = parts.has_exact_size(part) or bool(part.keys() & {"min_pixels", "total_pixels"})
    # A processor without timestamps takes the frames for evenly spaced over the total that their metadata gives.
    is_processors_pick = not processing.HAS_TIMESTAMPS and parts.is_processors_pick(part, clip)

    def frame_size(frames: int, size: Size) -> Size:
        if not is_limited:
            return size if isinstance(clip.source, Video) else processing.frame_size(processor, frames, size, keep_size)
        most = parts.frame_limit(part, frames, side)
        if has_own_budget:
            asked = parts.area(part, "min_pixels", 0) if "min_pixels" in part else None
            least, most = processing.frame_areas(frames, asked, most, "total_pixels" in part)
            return parts.asked_size(part | {"max_pixels": max(most, side**2)}, size, least, most, side)
        if processing.HAS_CLIP_BUDGET:  # which is applied afterwards
            return fitted_size(*size, int(most), side)
        own = processing.frame_size(processor, frames, size, keep_size)
        return own if own[0] * own[1] <= most else rounded_size(size, side, 0, most)

    def choose(outline: Outline) -> tuple[Sequence[int], Size]:
        clip.check_rate(outline)
        pick = settings.sample_frames if settings.do_sample_frames else None
        numbers = parts.picked(outline, pick) if is_processors_pick else clip.sampling.numbers(outline)
        return numbers, frame_size(len(numbers), outline.size)

    resize = partial(parts.resized, settings=settings)
    if isinstance(clip.source, Video):
        video = parts.resampled(clip.source, choose, resize)
    else:  # the decoder scales to a limit, as in load_video; a size that the processor can give gets its own pixels
        decoder_scales = is_limited and processing.HAS_CLIP_BUDGET
        video = read_clip(clip.source, choose, fps=clip.images_fps, resize=None if decoder_scales else resize)
    if not (processing.HAS_TIMESTAMPS or is_processors_pick):
        video = parts.with_own_total(video)
    if is_limited:
        video = replace(video, max_pixels=video.frames.shape[2:].numel())
    has_final_size = not processing.HAS_CLIP_BUDGET if is_limited else not isinstance(clip.source, Video)
    return video if has_final_size else _within_budget(processor, video, keep_size or has_own_budget)


def _within_budget(processor: ProcessorMixin, video: Video, keep_size: bool) -> Video:
    """Resize loaded frames as the processor would, and warn if that undoes a size that the user chose."""
    count, _, old_height, old_width = video.frames.shape
    processing = processing_of(processor)
    height, width = processing.frame_size(processor, count, (old_height, old_width), keep_size)
    if video.max_pixels is not None and min(old_height - height, old_width - width) >= processing.TOKEN_SIDE:
        warnings.warn(
            f"vlkernels: the processor's budget for a whole clip shrinks these frames from {old_width}x{old_height} "
            f"to {width}x{height}; pass keep_size=True to keep them as they were loaded",
            stacklevel=5,
        )
    return replace(video, frames=parts.resized(video.frames, (height, width), processor.video_processor))
