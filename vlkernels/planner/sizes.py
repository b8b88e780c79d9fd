"""A model's sizes, and the published ones."""

from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Tower:
    depth: int
    width: int
    mlp_width: int
    deepstack: int = 3  # levels, each with a merger of its own
    positions: int = 2304
    patch: int = 16
    merge: int = 2
    pair: int = 2  # frames in a patch

    @cached_property
    def row_width(self) -> int:
        return 3 * self.pair * self.patch**2

    @cached_property
    def token_side(self) -> int:
        return self.patch * self.merge

    @cached_property
    def block_parameters(self) -> int:
        return 4 * self.width**2 + 2 * self.width * self.mlp_width

    def parameters(self, out_width: int) -> int:
        merged = self.merge**2 * self.width
        mergers = (1 + self.deepstack) * merged * (merged + out_width)
        return self.depth * self.block_parameters + mergers + (self.row_width + self.positions) * self.width

    def adapter_parameters(self, out_width: int, rank: int) -> int:
        mergers = (1 + self.deepstack) * (3 * self.merge**2 * self.width + out_width)
        return rank * (self.depth * (8 * self.width + 2 * self.mlp_width) + mergers)


@dataclass(frozen=True)
class Model:
    """Counts of parameters leave out norms and biases, which are under 0.1% of them."""

    name: str  # a hub name or a folder, as a trainer takes it
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int  # of one expert, in a MoE
    tower: Tower | None
    experts: int = 0
    experts_per_token: int = 1
    head_size: int = 128
    vocabulary: int = 151_936
    tied: bool = False
    context: int = 262_144

    @cached_property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @cached_property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @cached_property
    def attention_parameters(self) -> int:
        return 2 * self.width * (self.q_width + self.kv_width)

    @cached_property
    def mlp_parameters(self) -> int:
        """Of one expert, in a MoE."""
        return 3 * self.width * self.mlp_width

    @cached_property
    def layer_parameters(self) -> int:
        return self.attention_parameters + max(1, self.experts) * self.mlp_parameters + self.experts * self.width

    @cached_property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width

    @cached_property
    def tower_parameters(self) -> int:
        return self.tower.parameters(self.width) if self.tower else 0

    @cached_property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (2 - self.tied) * self.embedding_parameters + self.tower_parameters


_TOWER = Tower(27, 1152, 4304)
_2B = Model("Qwen/Qwen3-VL-2B-Instruct", 28, 2048, 16, 8, 6144, Tower(24, 1024, 4096), tied=True)
_8B = Model("Qwen/Qwen3-VL-8B-Instruct", 36, 4096, 32, 8, 12_288, _TOWER)
_32B = Model("Qwen/Qwen3-VL-32B-Instruct", 64, 5120, 64, 8, 25_600, _TOWER)
_30B = Model("Qwen/Qwen3-VL-30B-A3B-Instruct", 48, 2048, 32, 4, 768, _TOWER, experts=128, experts_per_token=8)

BUILT_IN = {"Qwen3-VL-2B": _2B, "Qwen3-VL-8B": _8B, "Qwen3-VL-32B": _32B, "Qwen3-VL-30B-A3B": _30B} | {
    name: replace(model, name=f"Qwen/{name}", tower=None, context=40_960)
    for name, model in (("Qwen3-8B", _8B), ("Qwen3-32B", _32B), ("Qwen3-30B-A3B", _30B))
}
