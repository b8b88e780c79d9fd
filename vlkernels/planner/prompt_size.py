"""How many patches and tokens a video and images become."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from vlkernels.models.sizes import Size, TowerSizes


@dataclass(frozen=True)
class PromptSize:
    """Text, perhaps one video whose frames all have one size, and perhaps images that do."""

    text_tokens: int
    tower: TowerSizes | None = None
    frames: int = 0
    pair_tokens: int = 0  # the features of one frame pair
    fps: float = 1.0  # of the sampled frames
    source: Size | None = None  # unknown if only the tokens were given
    size: Size | None = None  # after resizing
    max_pixels: int | None = None  # per frame
    sample_fps: float | None = None  # if the frames are taken at a rate
    images: int = 0
    image_source: Size | None = None
    image_size: Size | None = None  # also of those that later turns bring

    @cached_property
    def pairs(self) -> int:
        return math.ceil(self.frames / self.tower.pair) if self.tower else 0

    @cached_property
    def video_tokens(self) -> int:
        return self.pairs * self.pair_tokens

    @cached_property
    def pair_patches(self) -> int:
        return self.pair_tokens * self.tower.merge**2 if self.tower else 0

    @cached_property
    def image_tokens(self) -> int:  # of one image
        return math.prod(self.image_size) // self.tower.token_side**2 if self.tower and self.image_size else 0

    @cached_property
    def marked_image_tokens(self) -> int:
        return self.image_tokens + self.tower.processor.image_marks if self.tower else 0

    @cached_property
    def patches(self) -> int:
        return (self.video_tokens + self.images * self.image_tokens) * self.tower.merge**2 if self.tower else 0

    @cached_property
    def tokens(self) -> int:
        marks = self.tower.processor.video_marks(self.pairs, self.tower.pair, self.fps) if self.tower else 0
        return self.text_tokens + self.video_tokens + marks + self.images * self.marked_image_tokens

    def with_frames(self, frames: int) -> "PromptSize":
        """Change the number of frames, and keep their size."""
        return replace(self, frames=frames, max_pixels=self.frame_budget if self.source else None)

    @cached_property
    def frame_budget(self) -> int:
        """Return the pixels that a frame may have."""
        assert self.tower is not None
        rules = self.tower.processor
        return self.max_pixels or rules.max_clip_pixels // (
            1 if rules.bounds_each_frame else self.pairs * self.tower.pair
        )


def video_prompt(
    tower: TowerSizes, frames: int, source: Size, max_pixels: int | None, text_tokens: int, fps: float
) -> PromptSize:
    padded = math.ceil(frames / tower.pair) * tower.pair
    height, width = _resized(tower, source, padded, max_pixels)
    tokens = height * width // tower.token_side**2
    return PromptSize(text_tokens, tower, frames, tokens, fps, source, (height, width), max_pixels)


def with_images(prompt: PromptSize, tower: TowerSizes, images: int, source: Size, max_pixels: int | None) -> PromptSize:
    rules = tower.processor
    size = rules.resized(source, tower.token_side, 1, rules.min_image_pixels, max_pixels or rules.max_image_pixels)
    return replace(prompt, tower=tower, images=images, image_source=source, image_size=size)


def prompt_of_length(tower: TowerSizes, frames: int, tokens: int, text_tokens: int, fps: float) -> PromptSize:
    """Size a prompt of so many `tokens`, whose frames take what the text and the timestamps leave."""
    empty = PromptSize(text_tokens, tower, frames, fps=fps)
    pair_tokens, rest = divmod(tokens - empty.tokens, empty.pairs)
    if pair_tokens < 1:
        raise ValueError(
            f"{frames:,} frames take at least {empty.tokens + empty.pairs:,} tokens, but --prompt-tokens is "
            f"{tokens:,}; raise it, or lower --frames"
        )
    return replace(empty, text_tokens=text_tokens + rest, pair_tokens=pair_tokens)


def frame_token_budget(prompt: PromptSize) -> int:
    """Return a limit, in whole tokens a frame, under which the processor gives the planned size."""
    tower, source = prompt.tower, prompt.source
    if tower is None or source is None:
        return prompt.pair_tokens
    below = max(1, prompt.frame_budget // tower.token_side**2)
    lower, upper = (_resized(tower, source, tower.pair, limit * tower.token_side**2) for limit in (below, below + 1))
    return below + 1 if upper == prompt.size != lower else below


def image_token_budget(prompt: PromptSize) -> int:
    """Return a limit, in whole tokens an image, under which the processor gives the planned size."""
    tower, source, tokens = prompt.tower, prompt.image_source, prompt.image_tokens
    assert tower is not None and source is not None
    limits = range(tokens, 2 * tokens)
    return next((n for n in limits if _resized(tower, source, 1, n * tower.token_side**2) == prompt.image_size), tokens)


def _resized(tower: TowerSizes, source: Size, frames: int, frame_pixels: int | None) -> Size:
    rules = tower.processor
    frames = 1 if rules.bounds_each_frame else frames
    max_pixels = frame_pixels * frames if frame_pixels else rules.max_clip_pixels
    return rules.resized(source, tower.token_side, frames, rules.min_clip_pixels, max_pixels)
