"""The vLLM plugin. vLLM calls `register` in each of its processes. Importing this does not import vLLM."""

from typing import TYPE_CHECKING, Any

from vlkernels.frameworks import environment

if TYPE_CHECKING:
    from transformers import ProcessorMixin

    from vlkernels.data.video.video import Video

__all__ = ["enable", "video_request"]


def register() -> None:
    vision_chunk = environment.vision_chunk()
    if environment.enabled():
        from vlkernels.integrations.vllm import plugin

        plugin.install(vision_chunk)


def enable(vision_chunk: int | None = None) -> None:
    """Switch the plugin on in this process and, through the environment, in those that it starts from now on.

    Call it before the engine is built, so that vLLM's memory profile sees the chunked tower.

    It changes the towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which then write their chunks into one output. On a GPU
    the last two get our fused rotation and residual LayerNorm; the linear layers and the attention stay vLLM's.
    Encoder CUDA graphs and `enable_tower_connector_lora` take the stock tower, the latter with a warning. Blocks under
    `compile_mm_encoder` are chunked but not fused.

    Another release of vLLM gets a warning, and an error if a function that the plugin wraps is gone or takes other
    arguments.

    Args:
        vision_chunk: patches per tower call; by default `VLKERNELS_VISION_CHUNK`, or else 8,192.
    """
    from vlkernels.integrations.vllm import plugin

    environment.switch_on(plugin.install, vision_chunk)


def video_request(
    processor: "ProcessorMixin",
    text: object,
    video: "Video | None" = None,
    *,
    keep_size: bool = False,
) -> dict[str, Any]:
    """Make the prompt for `LLM.generate` that has the ids and pixels of `vlkernels.video_prompt` on the same arguments.

    In place of `text` and `video` it takes the result of `chat_prompt`, or the messages for it.

    The engine neither samples nor resizes its frames. vLLM tokenises Qwen3-VL's timestamps apart from the text before
    a video. If the two would share a token, as after a space, this raises; end that text with a newline.
    """
    from vlkernels.integrations.vllm import request

    return request.video_request(processor, text, video, keep_size)
