"""The SGLang plugin. SGLang calls `register` in each of its processes. Importing this does not import SGLang."""

from typing import TYPE_CHECKING, Any

from vlkernels.frameworks import environment

if TYPE_CHECKING:
    from transformers import ProcessorMixin

    from vlkernels.data.video.video import Video

__all__ = ["enable", "video_request"]


def register() -> None:
    try:
        vision_chunk = environment.vision_chunk()
        if environment.enabled():
            from vlkernels.integrations.sglang import plugin

            plugin.install(vision_chunk)
    except (ValueError, ImportError) as error:  # SGLang would log it, and serve without the plugin
        raise SystemExit(str(error)) from error


def enable(vision_chunk: int | None = None) -> None:
    """Switch the plugin on in this process and, through the environment, in those that it starts from now on.

    Args:
        vision_chunk: patches per tower call; by default `VLKERNELS_VISION_CHUNK`, or else 8,192.
    """
    from vlkernels.integrations.sglang import plugin

    environment.switch_on(plugin.install, vision_chunk)


def video_request(
    processor: "ProcessorMixin",
    text: object,
    video: "Video | None" = None,
    *,
    keep_size: bool = False,
) -> dict[str, Any]:
    """Make keywords for `Engine.generate` with the ids and pixels that `vlkernels.video_prompt` would give.

    In place of `text` and `video` it takes the result of `chat_prompt`, or the messages for it.

    It carries the trainer's ids and fp32 patch rows, as SGLang's `processor_output`.
    """
    import torch

    from vlkernels.data.chats import request_prompt

    prompt = request_prompt(processor, text, video, keep_size)
    request = {"input_ids": prompt["input_ids"][0].tolist()}
    processed = {"format": "processor_output", "input_ids": prompt["input_ids"]}
    for pixels, grids in (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")):
        if pixels in prompt:
            processed |= {pixels: prompt[pixels].to(torch.float32), grids: prompt[grids]}
    if "second_per_grid_ts" in prompt:  # from which SGLang makes the positions' time axis
        processed["second_per_grid_ts"] = prompt["second_per_grid_ts"]
    if "pixel_values_videos" in prompt or "pixel_values" in prompt:  # SGLang takes one such item, which holds them all
        request["video_data" if "pixel_values_videos" in prompt else "image_data"] = [processed]
    return request
