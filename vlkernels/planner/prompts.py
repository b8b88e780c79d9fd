"""How many patches and tokens a video and images become."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from vlkernels.planner.sizes import Tower

CLIP_PIXELS = 25_165_824  # the published processor's budget, which covers all the frames together
FPS = 2.0  # at which it samples
_LEAST_CLIP_PIXELS = 4096
_LEAST_IMAGE_PIXELS, _IMAGE_PIXELS = 65_536, 16_777_216
_IMAGE_MARKS = 2  # the vision start and end
_MOST_ASPECT = 200
_PAIR_MARKS = 8  # "<", a digit, ".", a digit, " seconds", ">", and the vision start and end

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Prompt:
    """Text, perhaps one video whose frames all have one size, and perhaps images that do."""

    text_tokens: int
    tower: Tower | None = None
    frames: int = 0
    pair_tokens: int = 0
    fps: float = FPS  # of the sampled frames
    source: Size | None = None  # unknown if only the tokens were given
    size: Size | None = None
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
    def image_tokens(self) -> int:
        """Of one image."""
        return math.prod(self.image_size) // self.tower.token_side**2 if self.tower and self.image_size else 0

    @cached_property
    def marked_image_tokens(self) -> int:
        return self.image_tokens + _IMAGE_MARKS

    @cached_property
    def patches(self) -> int:
        return (self.video_tokens + self.images * self.image_tokens) * self.tower.merge**2 if self.tower else 0

    @cached_property
    def tokens(self) -> int:
        return self.text_tokens + self.video_tokens + self._mark_tokens() + self.images * self.marked_image_tokens

    def with_frames(self, frames: int) -> "Prompt":
        """At the present size of a frame."""
        return replace(self, frames=frames, max_pixels=self.frame_budget if self.source else None)

    @cached_property
    def frame_budget(self) -> int:
        """The pixels that a frame may have."""
        assert self.tower is not None
        return self.max_pixels or CLIP_PIXELS // (self.pairs * self.tower.pair)

    def _mark_tokens(self) -> int:
        """Each pair is dated by the mean time of its frames, and each digit is a token."""
        if not self.tower or not self.pairs:
            return 0
        step, middle = self.tower.pair / self.fps, (self.tower.pair - 1) / 2 / self.fps
        firsts = (math.ceil((10**digits - 0.05 - middle) / step) for digits in range(1, 7))  # with one digit more
        return self.pairs * _PAIR_MARKS + sum(max(0, self.pairs - max(0, first)) for first in firsts)


def video_prompt(
    tower: Tower, frames: int, source: Size, max_pixels: int | None, text_tokens: int, fps: float = FPS
) -> Prompt:
    whole = math.ceil(frames / tower.pair) * tower.pair
    height, width = resized(source, whole, max_pixels * whole if max_pixels else CLIP_PIXELS, tower.token_side)
    tokens = height * width // tower.token_side**2
    return Prompt(text_tokens, tower, frames, tokens, fps, source, (height, width), max_pixels)


def with_images(prompt: Prompt, tower: Tower, images: int, source: Size, max_pixels: int | None) -> Prompt:
    size = resized(source, 1, max_pixels or _IMAGE_PIXELS, tower.token_side, _LEAST_IMAGE_PIXELS)
    return replace(prompt, tower=tower, images=images, image_source=source, image_size=size)


def prompt_of_length(tower: Tower, frames: int, tokens: int, text_tokens: int, fps: float = FPS) -> Prompt:
    """The frames take what the text and the timestamps leave."""
    empty = Prompt(text_tokens, tower, frames, fps=fps)
    pair_tokens, rest = divmod(tokens - empty.tokens, empty.pairs)
    if pair_tokens < 1:
        raise ValueError(
            f"{frames:,} frames take at least {empty.tokens + empty.pairs:,} tokens, but --prompt-tokens is "
            f"{tokens:,}; raise it, or lower --frames"
        )
    return replace(empty, text_tokens=text_tokens + rest, pair_tokens=pair_tokens)


def resized(source: Size, frames: int, clip_pixels: int, side: int, least: int = _LEAST_CLIP_PIXELS) -> Size:
    """The processor's rule: whole tokens of `side` pixels, in the same proportions, within a budget for the clip."""
    if min(source) < side:
        scale = side / min(source)
        source = int(source[0] * scale), int(source[1] * scale)
    if max(source) > _MOST_ASPECT * min(source):
        raise ValueError(f"the processor refuses frames over {_MOST_ASPECT} times as long as wide; check --resolution")
    rows, columns = (round(length / side) for length in source)
    pixels, least = frames * source[0] * source[1], min(least, clip_pixels)
    if frames * rows * columns * side**2 > clip_pixels:
        rows, columns = (max(1, math.floor(length / math.sqrt(pixels / clip_pixels) / side)) for length in source)
    elif frames * rows * columns * side**2 < least:
        rows, columns = (math.ceil(length * math.sqrt(least / pixels) / side) for length in source)
    return rows * side, columns * side


def frame_token_budget(prompt: Prompt) -> int:
    """A limit in whole tokens a frame that gives the planned size."""
    if prompt.tower is None or prompt.source is None:
        return prompt.pair_tokens
    side, pair = prompt.tower.token_side, prompt.tower.pair
    below = max(1, prompt.frame_budget // side**2)
    if resized(prompt.source, pair, pair * (below + 1) * side**2, side) != prompt.size:
        return below
    return below if resized(prompt.source, pair, pair * below * side**2, side) == prompt.size else below + 1


def image_token_budget(prompt: Prompt) -> int:
    """The same for an image."""
    assert prompt.tower is not None
    assert prompt.image_source is not None
    source, side, least = prompt.image_source, prompt.tower.token_side, prompt.image_tokens
    limits = (n for n in range(least, 2 * least) if resized(source, 1, n * side**2, side) == prompt.image_size)
    return next(limits, least)
