"""slime's own `generate`, with a group's prompt processed once and with its videos in the request to SGLang."""

from argparse import Namespace
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from slime.rollout import sglang_rollout

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.integrations.slime import prompts
from vlkernels.integrations.slime.videos import SentVideos

if TYPE_CHECKING:
    from slime.utils.types import Sample
    from transformers import ProcessorMixin

_videos: WeakValueDictionary[tuple[int, str], SentVideos] = WeakValueDictionary()  # for as long as a sample lives
_with_video: ContextVar["Sample | None"] = ContextVar("with_video", default=None)  # the sample of this asyncio task


async def generate(args: Namespace, sample: "Sample", sampling_params: dict[str, object]) -> "Sample":
    has_video = _prepare_videos(sample, sglang_rollout.GenerateState(args).processor)
    prompts.share(args, sample)
    _send_videos()
    token = _with_video.set(sample if has_video else None)
    try:
        return await sglang_rollout.generate(args, sample, sampling_params)
    finally:
        _with_video.reset(token)


def _prepare_videos(sample: "Sample", processor: "ProcessorMixin | None") -> bool:
    """Replace the sample's videos with its group's `SentVideos`, and tell whether it has any."""
    if not (videos := (sample.multimodal_inputs or {}).get("videos")):
        if (placeholder := getattr(processor, "video_token", None)) and placeholder in str(sample.prompt):
            raise ValueError(
                f"sample {sample.index} has {placeholder} in its prompt, but no video. slime's dataset drops one that "
                "it cannot read; check the file, and that slime has torchcodec or decord"
            )
        return False
    if not isinstance(videos, SentVideos):  # or it is an interrupted sample that goes on
        key = sample.group_index, str(sample.prompt)
        if (sent := _videos.get(key)) is None:
            sent = SentVideos(videos)
            if sample.group_index is not None:  # an evaluation's samples have no group
                _videos[key] = sent
        sample.multimodal_inputs = sample.multimodal_inputs | sent.processor_inputs(processor)
    return True


@cache
def _send_videos() -> None:
    around(sglang_rollout, "post")(_post)  # slime has no hook between making a request and sending it


async def _post(stock: Function, url: str, payload: dict[str, Any], *args: object, **kwargs: object) -> Any:
    if (sample := _with_video.get()) is None:
        return await stock(url, payload, *args, **kwargs)
    payload = {name: value for name, value in payload.items() if name != "input_ids"}  # SGLang expands the placeholders
    payload |= {"text": sample.prompt + sample.response, "video_data": sample.multimodal_inputs["videos"].files}
    output = await stock(url, payload, *args, **kwargs)
    # An aborted request may report no tokens, and a response's text may split into other tokens than were sampled.
    counted = output["meta_info"].get("prompt_tokens")
    if counted and not sample.response and counted != len(sample.tokens):
        raise ValueError(
            f"SGLang made {counted:,} tokens of a prompt with video, and the trainer {len(sample.tokens):,}; drop any "
            "video settings from --sglang-mm-process-config, and VIDEO_MAX_PIXELS from the engines' environment"
        )
    return output
