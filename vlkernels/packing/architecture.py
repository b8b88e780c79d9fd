"""What packing and the runtime need to know of a model. It imports no torch, so the planner can read it too."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vlkernels.layout.spans import Ints

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FULL_ATTENTION, LINEAR_ATTENTION = "full_attention", "linear_attention"


@dataclass(frozen=True)
class Vocabulary:
    """The number of tokens, and the ids that mark images and videos. An id that the model lacks is -1."""

    size: int
    image: int = -1  # the placeholder for one feature of an image
    video: int = -1
    vision_start: int = -1
    vision_end: int = -1
    has_whole_videos: bool = False  # a video is one run of placeholders, and not a run for each frame pair

    def placeholder(self, kind: str) -> int:
        return self.image if kind == "image" else self.video

    def check(self, ids: Ints, name: str) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self.size)]):
            raise ValueError(
                f"{name} holds the token id {outside[0]}, outside the vocabulary of {self.size}; "
                "use this model's tokenizer, and drop padding values such as -100"
            )


@dataclass(frozen=True)
class Geometry:
    """How a vision tower's patches make up tokens."""

    merge: int  # a token is merge x merge patches
    row_width: int  # the pixel values of one patch


def geometry_of(vision: "PreTrainedConfig") -> Geometry:
    """Read the geometry from a tower's config. Megatron's configs have the same fields."""
    return Geometry(vision.spatial_merge_size, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)


class PairSeconds(NamedTuple):
    """The time that each frame pair of a video covers: its entry in the processor's `second_per_grid_ts`."""

    value: float
    dtype: str | None = None  # the name of that of the tensor that held it, in which the stock model then rounds


class VideoTimes(NamedTuple):
    """A video that starts at position p has its frame pairs at `p * scale + pairs` on M-RoPE's first axis."""

    pairs: Ints
    scale: int
    length: int  # the text after it starts at p + this, unless a frame has more rows or columns
    has_rows_per_pair: bool  # or the second axis goes through a frame's rows only once, over the whole video


class TimeAxis(Protocol):
    """The rule of a model whose first axis of M-RoPE follows a video's clock."""

    def times(self, pairs: int, seconds: PairSeconds) -> VideoTimes: ...

    def engine_difference(self) -> str | None:
        """Say so if the engines follow another rule."""


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of a gated delta net, the one kind of linear attention that a pack runs on."""

    key_heads: int  # each is shared by value_heads / key_heads consecutive value heads
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # the width of the causal convolution


@dataclass(frozen=True)
class Architecture:
    """One model's sizes and flags, which its family in `models/` reads from the config."""

    vocabulary: Vocabulary
    heads: int  # before tensor parallelism divides them
    kv_heads: int
    layers: tuple[str, ...]  # each one's kind, in Transformers' words
    position_axes: int = 1  # 3 for M-RoPE
    time_axis: TimeAxis | None = None  # without one, each frame pair is placed as an image is
    needs_token_types: bool = False  # without `mm_token_type_ids`, images and videos get the positions of text
    experts_per_token: int = 0
    has_qk_norm: bool = True  # each head's query and key are normalised before they turn
    has_output_gate: bool = False  # `q_proj` also gives a sigmoid gate for attention's output
    delta_net: DeltaNet | None = None  # the sizes of the LINEAR_ATTENTION layers
    geometry: Geometry | None = None  # None without a tower
    tower_width: int = 0
    deepstack_levels: int = 0  # so many of the first layers get more of the tower's features added to their output
    is_generic: bool = False  # it has no tuned family, so its own forward embeds each prompt with media

    @property
    def has_media(self) -> bool:
        """Whether the model reads images or videos."""
        return max(self.vocabulary.image, self.vocabulary.video) >= 0
