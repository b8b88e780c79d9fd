"""The vLLM plugin. vLLM calls `register` in each of its processes. Importing this does not import vLLM."""

from typing import TYPE_CHECKING, Any

from vlkernels import environment

if TYPE_CHECKING:
    from vlkernels.video.video import Video

__all__ = ["enable", "video_request"]


def register() -> None:
    vision_chunk = environment.vision_chunk()
    if environment.enabled():
        from vlkernels.integrations.vllm import plugin

        plugin.install(vision_chunk)


def enable(vision_chunk: int | None = None) -> None:
    """Switch the plugin on in this process and, through the environment, in those that it starts from now on.

    Call it before the engine is built, so that vLLM's memory profile sees the chunked tower.

    Args:
        vision_chunk: patches per tower call; by default `VLKERNELS_VISION_CHUNK`, or else 8,192.
    """
    from vlkernels.integrations.vllm import plugin

    environment.switch_on(plugin.install, vision_chunk)


def video_request(
    processor: Any, text: Any, video: "Video | None" = None, *, keep_size: bool = False
) -> dict[str, Any]:
    """The prompt for `LLM.generate` that has the ids and pixels of `vlkernels.video_prompt` on the same arguments.

    In place of `text` and `video` it takes the result of `chat_prompt`, or the messages for it.
    """
    from vlkernels.integrations.vllm import request

    return request.video_request(processor, text, video, keep_size)
