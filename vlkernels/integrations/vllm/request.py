"""A request that leaves vLLM nothing to decide: no frames to sample, no size to pick, one placeholder to expand."""

from typing import Any

from vlkernels.integrations.hf.prompts import video_chat, video_prompt
from vlkernels.video.video import Video


def video_request(processor: Any, text: str, video: Video, keep_size: bool) -> dict[str, Any]:
    prompt, chat = video_prompt(processor, text, video, keep_size), video_chat(processor, text)
    # Some processors drop the chat template's marks around the video, and vLLM may keep them. A bare placeholder is
    # expanded alike by all.
    if (prompt["input_ids"] == processor.vision_start_token_id).sum() == prompt["video_grid_thw"][0, 0]:
        marked = processor.vision_start_token + processor.video_token + processor.vision_end_token
        chat = chat.replace(marked, processor.video_token)
    frames, (metadata,) = prompt["pixel_values_videos"], video.processor_inputs()["video_metadata"]
    frames = frames.expand(len(metadata["frames_indices"]), -1, -1, -1)  # a single frame is listed twice
    return {
        "prompt_token_ids": processor.tokenizer(chat)["input_ids"],
        "multi_modal_data": {"video": (frames.permute(0, 2, 3, 1).numpy(), metadata | {"do_sample_frames": False})},
        "mm_processor_kwargs": {"do_resize": False},
    }
