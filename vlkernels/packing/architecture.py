"""What packing and the runtime need to know of a model. A family reads it from the model's config."""

from dataclasses import dataclass

from vlkernels.packing.clips import Geometry
from vlkernels.packing.placeholders import Vocabulary

FULL_ATTENTION, LINEAR_ATTENTION = "full_attention", "linear_attention"


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of a gated delta net, the one kind of linear attention that a pack runs on."""

    key_heads: int  # each serves value_heads / key_heads consecutive value heads
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # of the causal convolution


@dataclass(frozen=True)
class Architecture:
    vocabulary: Vocabulary
    heads: int  # before tensor parallelism divides them
    kv_heads: int
    layers: tuple[str, ...]  # each one's kind, in Transformers' words
    position_axes: int = 1  # 3 for M-RoPE
    experts_per_token: int = 0
    geometry: Geometry | None = None  # None without a tower
    tower_width: int = 0
    delta_net: DeltaNet | None = None  # of the LINEAR_ATTENTION layers
    is_generic: bool = False  # no tuned family, so its own forward embeds each prompt with media

    @property
    def has_media(self) -> bool:
        """Whether the model reads images or videos."""
        return max(self.vocabulary.image, self.vocabulary.video) >= 0
