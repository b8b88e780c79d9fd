"""`chat_prompt` and `video_prompt` for any processor. Qwen3-VL's videos and images are read and sized here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vlkernels.data import chat_parts as parts
from vlkernels.data import processor_prompts, prompts
from vlkernels.data.chat_parts import ANY_AREA, SIZE_KEYS, Chat, Clip, Part, Size, Videos
from vlkernels.data.video.images import channels_first, read_image
from vlkernels.data.video.loading import read_clip
from vlkernels.data.video.sampling import fitted_size
from vlkernels.data.video.video import Outline, Video
from vlkernels.packing.frames import Frames
from vlkernels.packing.processors import check_processor, keeps_frames

_PROBE = "vlkernels-probe-{}-"  # a turn's text, to be found again in the templated chat


def chat_prompt(
    processor: Any,
    messages: Any,
    add_generation_prompt: bool,
    keep_size: bool,
    template_options: Mapping[str, Any] | None = None,
    known: Videos | None = None,
) -> Any:
    _check_kind(processor)
    chat, known = Chat.of(messages), {} if known is None else known
    template = {"add_generation_prompt": add_generation_prompt, **(template_options or {})}
    check_turns(processor, chat.messages, template)
    if isinstance(processor, PreTrainedTokenizerBase):
        return processor_prompts.tokenizer_prompt(processor, chat, template)
    if not keeps_frames(processor) or (chat.media["image"] and not keeps_frames(processor, "image")):
        return processor_prompts.chat_prompt(processor, chat, template, keep_size, known)
    text = processor.apply_chat_template(chat.messages, tokenize=False, **template)
    prompts.check_text(text, processor)
    for kind, listed in chat.media.items():
        if (count := text.count(token := getattr(processor, f"{kind}_token"))) != len(listed):
            raise ValueError(
                f"the messages hold {len(listed)} {kind} parts, but the templated chat has {count} {token}; "
                "remove that token from the text, and keep media out of roles whose template drops them, such as system"
            )
    videos = [parts.read_once(part, known, partial(_video, processor, part, keep_size)) for part in chat.media["video"]]
    images = [_image(processor, part, keep_size) for part in chat.media["image"]]
    return prompts.media_prompt(processor, text, videos, images)


def video_prompt(processor: Any, text: str, video: Video, keep_size: bool) -> Any:
    _check_kind(processor)
    if not isinstance(video, Video):
        raise TypeError(f"video must be the result of vlkernels.load_video, got {type(video).__name__}")
    if not isinstance(text, str):
        raise TypeError(f"text must be one string, got {type(text).__name__}; call video_prompt once for each prompt")
    if keeps_frames(processor):
        text = prompts.video_chat(processor, text)
        return prompts.media_prompt(processor, text, [prompts.sized_video(processor, video, keep_size)], [])
    placeholder = getattr(processor, "video_token", None)
    if (placeholder and placeholder in text) or is_templated(processor, text):
        return processor_prompts.templated_video_prompt(processor, text, video, keep_size)
    return chat_prompt(processor, [{"role": "user", "content": [{"video": video}, {"text": text}]}], True, keep_size)


def is_templated(processor: Any, text: str) -> bool:
    """Tell whether a text opens or closes as the chat template opens or closes a question."""
    if not processor.chat_template:
        return False
    question, tokenizer = _PROBE.format(0), getattr(processor, "tokenizer", processor)
    chat = _templated(processor, [{"role": "user", "content": question}], {"add_generation_prompt": True})
    opening, _, closing = chat.partition(question)
    first_marks = tuple(mark for mark in tokenizer.get_added_vocab() if opening.startswith(mark))
    return text.lstrip().startswith(first_marks) or bool(closing.strip() and text.rstrip().endswith(closing.strip()))


def check_turns(processor: Any, messages: Sequence[Mapping[str, Any]], template: Mapping[str, Any]) -> None:
    """Refuse a turn that the chat template leaves out, as Qwen3-VL's does with a role that it does not know."""
    if [message["role"] for message in messages] == ["user"]:
        return
    probes = [{**message, "content": _PROBE.format(index)} for index, message in enumerate(messages)]
    chat = _templated(processor, probes, template)
    for index, (message, probe) in enumerate(zip(messages, probes, strict=True)):
        # Some templates show an assistant's calls of tools in place of its text.
        if message.get("content") and not message.get("tool_calls") and probe["content"] not in chat:
            raise ValueError(
                f"the chat template leaves out message {index}, whose role is {message['role']!r}; use the roles "
                "that it knows, such as user and assistant, with a system turn only at the start"
            )


def _templated(processor: Any, messages: list[Part], template: Mapping[str, Any]) -> str:
    """Render messages whose contents are strings, in the form that a tokenizer's or a processor's template reads."""
    if not isinstance(processor, PreTrainedTokenizerBase):
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    return processor.apply_chat_template(messages, tokenize=False, **template)


def request_prompt(processor: Any, text: Any, video: Video | None, keep_size: bool) -> Any:
    """The trainer's prompt for any arguments of an engine's `video_request`."""
    check_processor(processor)
    if video is not None or isinstance(text, str):
        return video_prompt(processor, text, video, keep_size)  # type: ignore[arg-type]
    prompt = text if isinstance(text, Mapping) else chat_prompt(processor, text, True, keep_size)
    pixels = [prompt[name] for name in ("pixel_values", "pixel_values_videos") if name in prompt]
    if "input_ids" not in prompt or not all(isinstance(one, Frames) for one in pixels):
        raise TypeError("the prompt must be the result of chat_prompt or video_prompt, with its pixels still uint8")
    return prompt


def _check_kind(processor: Any) -> None:
    if not isinstance(processor, ProcessorMixin | PreTrainedTokenizerBase):
        raise TypeError(f"processor must be a Transformers processor or tokenizer, got {type(processor).__name__}")


def _image(processor: Any, part: Part, keep_size: bool) -> Tensor:
    pixels, limits = channels_first(read_image(part["source"], "an image"))[None], processor.image_processor.size
    least, most = (1, ANY_AREA) if keep_size else (limits["shortest_edge"], limits["longest_edge"])
    size = parts.asked_size(part, pixels.shape[2:], least, most)
    return prompts.resized(pixels.contiguous(), size, processor.video_processor)


def _video(processor: Any, part: Part, keep_size: bool) -> Video:
    clip = Clip.of(part, processor.video_processor)
    exact, limited, is_loaded = parts.has_exact_size(part), part.keys() & set(SIZE_KEYS), isinstance(clip.source, Video)

    def choose(outline: Outline) -> tuple[Sequence[int], Size]:
        clip.check_rate(outline)
        numbers, size = clip.sampling.numbers(outline), outline.size
        if not limited:
            return numbers, size if is_loaded else prompts.video_size(processor, len(numbers), size, keep_size)
        most = parts.frame_limit(part, len(numbers))
        if exact or "min_pixels" in part:
            return numbers, parts.asked_size(part | {"max_pixels": most}, size, 1, most)
        return numbers, fitted_size(*size, most)

    scale = partial(prompts.resized, videos=processor.video_processor)
    if isinstance(clip.source, Video):
        video = parts.resampled(clip.source, choose, scale)
    else:  # the decoder scales to a limit, as in load_video; the processor's own sizes get its own pixels
        video = read_clip(clip.source, choose, fps=clip.images_fps, resize=None if limited else scale)
        if not limited:
            return video
    if limited:
        video = replace(video, max_pixels=video.frames.shape[2:].numel())
    return prompts.sized_video(processor, video, keep_size or exact)
