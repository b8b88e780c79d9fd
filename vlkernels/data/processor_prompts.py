"""Prompts from a tokenizer, or from a processor of no tuned family, which does all but decode the videos."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial

import torch
from PIL import Image
from torch import Tensor
from transformers import BaseImageProcessor, BatchEncoding, BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.video_utils import VideoMetadata

from vlkernels.data import chat_parts as parts
from vlkernels.data.chat_parts import ANY_AREA, SIZE_KEYS, Chat, Part, PickFrames, Size, VideoPart, Videos
from vlkernels.data.video.images import channels_first, read_image
from vlkernels.data.video.loading import read_clip
from vlkernels.data.video.video import Outline, Video


def tokenizer_prompt(tokenizer: PreTrainedTokenizerBase, chat: Chat, template: Mapping[str, object]) -> BatchEncoding:
    """Tokenize a chat of text. Its parts are joined, since a tokenizer's template would print a list of them."""
    _check_media(tokenizer, chat.media)
    messages = [
        one if isinstance(one["content"], str) else one | {"content": "".join(part["text"] for part in one["content"])}
        for one in chat.messages
    ]
    return tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **template)


def chat_prompt(
    processor: ProcessorMixin, chat: Chat, template: Mapping[str, object], keep_size: bool, known: Videos
) -> BatchFeature:
    media = _Media(processor, chat.media, keep_size, known)
    data = {"image": iter(media.images), "video": iter(media.videos)}

    def filled(part: Part) -> Part:
        if (kind := part["type"]) != "text":
            return part | {kind: next(data[kind])}
        parts.check_text(part["text"], processor)
        return part

    messages = []
    for message in chat.messages:  # many processors' templates drop a content that is not a list
        content = message["content"]
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        messages.append(message | {"content": list(map(filled, content))})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return _inputs(media.processor.apply_chat_template(messages, **options, **template))


def templated_video_prompt(processor: ProcessorMixin, text: str, video: Video, keep_size: bool) -> BatchFeature:
    media = _Media(processor, {"image": [], "video": [{"source": video}]}, keep_size, parts.VideosOfOneCall())
    bos = processor.tokenizer.bos_token
    options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}  # as `apply_chat_template` does
    return _inputs(media.processor(text=[text], videos=[list(media.videos)], return_tensors="pt", **options))


def _inputs(output: BatchFeature) -> BatchFeature:
    return BatchFeature({name: value for name, value in output.items() if name != "video_metadata"})


def _check_media(processor: object, media: Mapping[str, list[Part]]) -> None:
    for kind, listed in media.items():
        if listed and getattr(processor, f"{kind}_processor", None) is None:
            raise TypeError(
                f"the prompt has {kind} parts, but {type(processor).__name__} has no {kind} processor; "
                f"pass the AutoProcessor of a model that takes {kind}s"
            )


class _Media:
    """One prompt's images and videos, and a copy of the processor that fetches those videos by their names."""

    def __init__(
        self, processor: ProcessorMixin, media: Mapping[str, list[Part]], keep_size: bool, known: Videos
    ) -> None:
        _check_media(processor, media)
        self.processor, self._known = copy(processor), known
        self.images: list[Image.Image | Tensor] = []
        self.videos = {f"video-{index}": _with_loaded_limit(part) for index, part in enumerate(media["video"])}
        if media["image"]:
            sizes = _Sizes(processor.image_processor, "image", media["image"], keep_size)
            self.images = [sizes.image(part) for part in media["image"]]
            self.processor.image_processor = sizes.for_sized_inputs()
        if self.videos:
            self._sizes = _Sizes(processor.video_processor, "video", list(self.videos.values()), keep_size)
            self.processor.video_processor = self._sizes.for_sized_inputs()
            self.processor.video_processor.fetch_videos = self._fetch

    def _fetch(
        self, names: list[str], sample_indices_fn: PickFrames | None = None
    ) -> tuple[list[Tensor], list[VideoMetadata]]:
        asked = [self.videos[name] for name in names]
        videos = [parts.read_once(part, self._known, partial(self._read, part, sample_indices_fn)) for part in asked]
        return [video.frames for video in videos], [VideoMetadata(**video.metadata) for video in videos]

    def _read(self, part: Part, pick: PickFrames | None) -> Video:
        """Read the frames that the part's keys ask for. Without such keys, the processor picks those of a file."""
        settings = self._sizes.settings
        clip = VideoPart.of(part, settings)
        is_processors_pick = parts.is_processors_pick(part, clip)

        def choose(outline: Outline) -> tuple[Sequence[int], Size]:
            clip.check_rate(outline)
            numbers = parts.picked(outline, pick) if is_processors_pick else clip.sampling.numbers(outline)
            return numbers, self._sizes.of(part, len(numbers), outline.size)

        resize = partial(parts.resized, settings=settings)
        if isinstance(clip.source, Video):
            video = parts.resampled(clip.source, choose, resize)
        else:
            video = read_clip(clip.source, choose, fps=clip.images_fps, resize=resize)
        return video if is_processors_pick else parts.with_own_total(video)


def _with_loaded_limit(part: Part) -> Part:
    video = part["source"]
    if not isinstance(video, Video) or video.max_pixels is None:
        return part
    if video.is_shrunk:
        raise ValueError(
            "load_video's max_pixels has already shrunk these frames, and this processor would resize them again; "
            f'load them without it, or give chat_prompt a part {{"video": PATH, "max_pixels": {video.max_pixels}}}'
        )
    return {"max_pixels": video.max_pixels} | part


class _Sizes:
    """The sizes at which an image or video processor gets one prompt's pixels, so that they are resized only once.

    A processor with a grid of patches takes any whole number of tokens. If a part asks for a size, all are sized here
    and it resizes none. Any other processor has a size of its own, and a part's keys can only be checked against that.
    """

    def __init__(self, settings: BaseImageProcessor, kind: str, listed: list[Part], keep_size: bool) -> None:
        self.settings, self._kind, self._keep_size = settings, kind, keep_size
        self._has_grid = f"{kind}_grid_thw" in settings.model_input_names and hasattr(settings, "merge_size")
        self._are_sized_here = self._has_grid and (keep_size or any(part.keys() & set(SIZE_KEYS) for part in listed))

    def for_sized_inputs(self) -> BaseImageProcessor:
        settings = copy(self.settings)
        if self._are_sized_here:
            settings.do_resize = False
        return settings

    def image(self, part: Part) -> Image.Image | Tensor:
        image = read_image(part["source"], "an image")
        if (size := self.of(part, 1, (image.height, image.width))) == (image.height, image.width):
            return image
        return parts.resized(channels_first(image)[None].contiguous(), size, self.settings)[0]

    def of(self, part: Part, frames: int, size: Size) -> Size:
        if not self._are_sized_here:
            self._check_own_size(part, frames, size)
            return size
        side = self.settings.patch_size * self.settings.merge_size
        own = parts.asked_size({}, size, 1, ANY_AREA, side) if self._keep_size else self._own_size(frames, size)
        most, least = parts.frame_limit(part, frames, side), parts.area(part, "min_pixels", 1)
        if not parts.has_exact_size(part) and least <= own[0] * own[1] <= most:
            return own
        return parts.asked_size(part | {"max_pixels": most}, size, min(most, own[0] * own[1]), most, side)

    def _own_size(self, frames: int, size: Size) -> Size:
        grid = self._of_blank(frames, size)[f"{self._kind}_grid_thw"][0]
        return int(grid[1]) * self.settings.patch_size, int(grid[2]) * self.settings.patch_size

    def _check_own_size(self, part: Part, frames: int, size: Size) -> None:
        if not (keys := sorted(part.keys() & set(SIZE_KEYS))):
            return
        output, blanks = self._of_blank(2, size), 2 if self._kind == "video" else 1
        area = max(value.numel() for value in output.values() if isinstance(value, Tensor)) // (3 * blanks)
        is_within = parts.area(part, "min_pixels", 0) <= area <= parts.frame_limit(part, frames, 1)
        if parts.has_exact_size(part) or not is_within:
            raise ValueError(
                f"{', '.join(keys)} cannot be met: {type(self.settings).__name__} makes {area:,} pixels of each "
                f"{'frame' if self._kind == 'video' else 'such image'}; leave that out, and set the processor's size"
            )

    def _of_blank(self, frames: int, size: Size) -> BatchFeature:
        options = {"return_tensors": "pt", "do_rescale": False, "do_normalize": False}
        if self._kind == "image":
            return self.settings([Image.new("RGB", size[::-1])], **options)
        device = "meta" if self._has_grid else "cpu"  # a grid may depend on the number of frames, but on no pixel
        blank = torch.zeros((max(frames, 2), 3, *size), dtype=torch.uint8, device=device)
        return self.settings([blank], do_sample_frames=False, input_data_format="channels_first", **options)
