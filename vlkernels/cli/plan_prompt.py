"""The prompt that the arguments of `vlkernels plan` describe."""

from argparse import Namespace
from dataclasses import replace
from math import floor

from vlkernels.layout.limits import MAX_FRAMES
from vlkernels.models.sizes import ModelSizes, Size, TowerSizes
from vlkernels.planner.prompt_size import PromptSize, prompt_of_length, video_prompt, with_images

FRAMES, _RESOLUTION, _TEXT_TOKENS = 180, (720, 1280), 50


def prompt_of(options: Namespace, model: ModelSizes) -> PromptSize:
    tower, text = model.tower, _TEXT_TOKENS if options.text_tokens is None else options.text_tokens
    names_video = any((options.frames, options.fps, options.duration, options.video))
    has_images = options.images or (options.turn_images and options.turns > 1)
    source = options.resolution or _RESOLUTION
    if options.prompt_tokens and (options.images or (options.max_pixels and not has_images)):
        flag = "--images" if options.images else "--max-pixels"
        raise ValueError(f"--prompt-tokens already sets the prompt's size; leave out {flag}")
    if options.video and options.duration:
        raise ValueError("--video already has a duration; leave out --duration")
    if options.prompt_tokens and not (names_video or has_images):
        return PromptSize(options.prompt_tokens)
    if model.has_unknown_tower:
        raise ValueError(
            f"the planner cannot know how many tokens {model.name} makes of a frame; pass the whole prompt's as "
            "--prompt-tokens, which `vlkernels check` prints, and no --frames, --duration or images"
        )
    if tower is None:
        raise ValueError(f"{model.name} takes no video; pass --prompt-tokens, and no --frames, --duration or images")

    if names_video or not (options.images or options.prompt_tokens):
        prompt = _video(options, tower, source, text)
    else:
        prompt = PromptSize(options.prompt_tokens or text)
    if not has_images:
        return prompt
    return with_images(prompt, tower, options.images, prompt.source or source, options.max_pixels)


def _video(options: Namespace, tower: TowerSizes, source: Size, text: int) -> PromptSize:
    rate = options.fps or (tower.processor.fps if options.duration else None)
    duration = span = options.duration
    available = MAX_FRAMES + 1
    if options.video:
        from vlkernels.data.video.loading import probe_video

        clip = probe_video(options.video, tower.processor.fps)
        source, duration, span, available = clip.size, clip.duration, clip.seconds, clip.frames
    frames = min(options.frames or FRAMES, available)
    if rate and duration:
        frames = min(max(1, floor(duration * rate + 1e-6)), options.frames or available, available)
    if frames > MAX_FRAMES:
        raise ValueError(f"{duration:g} s at {rate:g} a second are over {MAX_FRAMES:,} frames; lower --fps or --frames")

    fps = (frames - 1) / span if frames > 1 and span else rate or tower.processor.fps
    if options.prompt_tokens:
        return replace(prompt_of_length(tower, frames, options.prompt_tokens, text, fps), sample_fps=rate)
    return replace(video_prompt(tower, frames, source, options.max_pixels, text, fps), sample_fps=rate)
