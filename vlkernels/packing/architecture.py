"""What packing and the runtime need to know of a model. A family reads it from the model's config."""

from dataclasses import dataclass

from vlkernels.packing.clips import Geometry
from vlkernels.packing.placeholders import Vocabulary

FULL_ATTENTION = "full_attention"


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
