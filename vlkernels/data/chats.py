"""`chat_prompt` and `video_prompt` for any processor, and checks on what a chat template does."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from vlkernels.data import processor_prompts, tuned_prompts
from vlkernels.data.chat_parts import Chat, Message, Processor, Videos, VideosOfOneCall
from vlkernels.data.frame_settings import FrameSettings, as_trained
from vlkernels.data.video.video import Video
from vlkernels.models.processors import keeps_frames, processing_of
from vlkernels.packing.frames import Frames

_PROBE = "vlkernels-probe-{}-"  # a turn's text, to be found again in the templated chat


def chat_prompt(
    processor: Processor,
    messages: object,
    add_generation_prompt: bool,
    keep_size: bool,
    template_options: Mapping[str, object] | None = None,
    known: Videos | None = None,
) -> BatchFeature:
    _check_kind(processor)
    chat, known = Chat.of(messages), VideosOfOneCall() if known is None else known
    settings, processor = FrameSettings.of(processor), as_trained(processor)  # which a checkpoint may have recorded
    keep_size = keep_size or settings.keeps_size(processor)
    for kind, listed in chat.media.items():
        listed[:] = [settings.applied(part, kind, processor) for part in listed]
    template = {"add_generation_prompt": add_generation_prompt, **(template_options or {})}
    check_turns(processor, chat.messages, template)
    if isinstance(processor, PreTrainedTokenizerBase):
        return processor_prompts.tokenizer_prompt(processor, chat, template)
    if not keeps_frames(processor) or (chat.media["image"] and not keeps_frames(processor, "image")):
        return processor_prompts.chat_prompt(processor, chat, template, keep_size, known)
    return tuned_prompts.chat_prompt(processor, chat, template, keep_size, known)


def video_prompt(processor: ProcessorMixin, text: object, video: object, keep_size: bool) -> BatchFeature:
    _check_kind(processor)
    if not isinstance(video, Video):
        raise TypeError(f"video must be the result of vlkernels.load_video, got {type(video).__name__}")
    if not isinstance(text, str):
        raise TypeError(f"text must be one string, got {type(text).__name__}; call video_prompt once for each prompt")
    if keeps_frames(processor):
        return tuned_prompts.video_prompt(processor, text, video, keep_size)
    placeholder = getattr(processor, "video_token", None)
    if (placeholder and placeholder in text) or is_templated(processor, text):
        return processor_prompts.templated_video_prompt(processor, text, video, keep_size)
    chat = Chat.of([{"role": "user", "content": [{"video": video}, {"text": text}]}])
    return processor_prompts.chat_prompt(processor, chat, {"add_generation_prompt": True}, keep_size, VideosOfOneCall())


def is_templated(processor: Processor, text: str) -> bool:
    return TemplateEdges.of(processor).match(text)


class TemplateEdges(NamedTuple):
    """How a chat template opens and closes a question, by which text that has been through it is known."""

    openings: tuple[str, ...] = ()
    closing: str = ""

    @classmethod
    def of(cls, processor: Processor) -> "TemplateEdges":
        if not processor.chat_template:
            return cls()
        question, tokenizer = _PROBE.format(0), getattr(processor, "tokenizer", processor)
        chat = _templated(processor, [{"role": "user", "content": question}], {"add_generation_prompt": True})
        opening, _, closing = chat.partition(question)
        return cls(tuple(mark for mark in tokenizer.get_added_vocab() if opening.startswith(mark)), closing.strip())

    def match(self, text: str) -> bool:
        return text.lstrip().startswith(self.openings) or bool(self.closing and text.rstrip().endswith(self.closing))


def check_turns(processor: Processor, messages: Sequence[Message], template: Mapping[str, object]) -> None:
    """Refuse a turn that the chat template leaves out, as many do with a role that they do not know."""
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


def _templated(processor: Processor, messages: list[Message], template: Mapping[str, object]) -> str:
    """Render messages whose contents are strings, in the form that a tokenizer's or a processor's template reads."""
    if not isinstance(processor, PreTrainedTokenizerBase):
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    return processor.apply_chat_template(messages, tokenize=False, **template)


def request_prompt(processor: ProcessorMixin, text: object, video: Video | None, keep_size: bool) -> BatchFeature:
    """Return the trainer's prompt for any arguments of an engine's `video_request`."""
    processing_of(processor)  # raises for a processor whose pixels cannot stay uint8
    if video is not None or isinstance(text, str):
        prompt = video_prompt(processor, text, video, keep_size)
    else:
        prompt = text if isinstance(text, Mapping) else chat_prompt(processor, text, True, keep_size)
    pixels = [prompt[name] for name in ("pixel_values", "pixel_values_videos") if name in prompt]
    if "input_ids" not in prompt or not all(isinstance(one, Frames) for one in pixels):
        raise TypeError("the prompt must be the result of chat_prompt or video_prompt, with its pixels still uint8")
    if difference := position_difference(processor, prompt):
        warnings.warn(f"vlkernels: {difference}", stacklevel=3)
    return prompt


def position_difference(processor: object, prompt: Mapping[str, object]) -> str | None:
    """Say why a trainer would give this prompt's videos other positions than an engine does, if it would."""
    if "video_grid_thw" not in prompt or "position_ids" in prompt or not keeps_frames(processor):
        return None
    return processing_of(processor).position_difference()


def _check_kind(processor: object) -> None:
    if not isinstance(processor, ProcessorMixin | PreTrainedTokenizerBase):
        raise TypeError(f"processor must be a Transformers processor or tokenizer, got {type(processor).__name__}")
