"""A model's sizes, and the published ones."""

from collections.abc import Iterator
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

    def merger_parameters(self, out_width: int) -> int:
        merged = self.merge**2 * self.width
        return (1 + self.deepstack) * merged * (merged + out_width)

    def parameters(self, out_width: int) -> int:
        mergers = self.merger_parameters(out_width)
        return self.depth * self.block_parameters + mergers + (self.row_width + self.positions) * self.width

    def adapter_parameters(self, out_width: int, rank: int) -> int:
        mergers = (1 + self.deepstack) * (3 * self.merge**2 * self.width + out_width)
        return rank * (self.depth * (8 * self.width + 2 * self.mlp_width) + mergers)


@dataclass(frozen=True)
class Recurrent:
    """Qwen3.5's gated delta nets. The attention layers between them have an output gate."""

    value_heads: int
    key_heads: int = 16
    key_size: int = 128
    value_size: int = 128
    kernel: int = 4
    interval: int = 4  # the last of every so many layers attends

    @cached_property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @cached_property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.value_width

    @cached_property
    def projected(self) -> int:
        """Those, the output's gate, and each head's decay and rate."""
        return self.channels + self.value_width + 2 * self.value_heads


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
    shared_width: int = 0  # of an expert that every token takes
    recurrent: Recurrent | None = None

    def attending(self, layers: int) -> int:
        """How many of the first so many layers attend."""
        return layers // self.recurrent.interval if self.recurrent else layers

    def attends(self, layer: int) -> bool:
        return self.recurrent is None or (layer + 1) % self.recurrent.interval == 0

    @cached_property
    def attention_layers(self) -> int:
        return self.attending(self.layers)

    @cached_property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @cached_property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @cached_property
    def gate_width(self) -> int:
        return self.q_width if self.recurrent else 0

    @cached_property
    def active_mlp_width(self) -> int:
        """Over all of a token's experts."""
        return self.experts_per_token * self.mlp_width + self.shared_width

    @cached_property
    def attention_parameters(self) -> int:
        return self.width * (2 * self.q_width + self.gate_width + 2 * self.kv_width)

    @cached_property
    def recurrent_parameters(self) -> int:
        net = self.recurrent
        return self.width * (net.projected + net.value_width) + net.channels * net.kernel if net else 0

    @cached_property
    def mlp_parameters(self) -> int:
        """Of one expert, in a MoE."""
        return 3 * self.width * self.mlp_width

    @cached_property
    def feed_forward_parameters(self) -> int:
        """Of a layer's MLP, or of all its experts and their gates."""
        gates = self.experts + bool(self.shared_width)
        return max(1, self.experts) * self.mlp_parameters + self.width * (3 * self.shared_width + gates)

    @cached_property
    def layer_parameters(self) -> int:
        """Of the largest."""
        return max(self.attention_parameters, self.recurrent_parameters) + self.feed_forward_parameters

    @cached_property
    def decoder_parameters(self) -> int:
        others = (self.layers - self.attention_layers) * self.recurrent_parameters
        return self.attention_layers * self.attention_parameters + others + self.layers * self.feed_forward_parameters

    @cached_property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width

    @cached_property
    def tower_parameters(self) -> int:
        return self.tower.parameters(self.width) if self.tower else 0

    @cached_property
    def parameters(self) -> int:
        return self.decoder_parameters + (2 - self.tied) * self.embedding_parameters + self.tower_parameters


_SMALL, _LARGE = Tower(24, 1024, 4096), Tower(27, 1152, 4304)
_QWEN3_VL = {
    "2B": Model("", 28, 2048, 16, 8, 6144, _SMALL, tied=True),
    "4B": Model("", 36, 2560, 32, 8, 9728, _SMALL, tied=True),
    "8B": Model("", 36, 4096, 32, 8, 12_288, _LARGE),
    "32B": Model("", 64, 5120, 64, 8, 25_600, _LARGE),
    "30B-A3B": Model("", 48, 2048, 32, 4, 768, _LARGE, 128, 8),
    "235B-A22B": Model("", 94, 4096, 64, 4, 1536, _LARGE, 128, 8),
}
_QWEN3_5 = {
    "0.8B": Model("", 24, 1024, 8, 2, 3584, Tower(12, 768, 3072), tied=True, recurrent=Recurrent(16)),
    "2B": Model("", 24, 2048, 8, 2, 6144, _SMALL, tied=True, recurrent=Recurrent(16)),
    "4B": Model("", 32, 2560, 16, 4, 9216, _SMALL, tied=True, recurrent=Recurrent(32)),
    "9B": Model("", 32, 4096, 16, 4, 12_288, _LARGE, recurrent=Recurrent(32)),
    "27B": Model("", 64, 5120, 24, 4, 17_408, _LARGE, recurrent=Recurrent(48)),
    "35B-A3B": Model("", 40, 2048, 16, 2, 512, _LARGE, 256, 8, shared_width=512, recurrent=Recurrent(32)),
    "122B-A10B": Model("", 48, 3072, 32, 2, 1024, _LARGE, 256, 8, shared_width=1024, recurrent=Recurrent(64)),
    "397B-A17B": Model("", 60, 4096, 32, 2, 1024, _LARGE, 512, 10, shared_width=1024, recurrent=Recurrent(64)),
}


def _published() -> Iterator[tuple[str, Model]]:
    for size, model in _QWEN3_VL.items():
        yield f"Qwen3-VL-{size}", replace(model, name=f"Qwen/Qwen3-VL-{size}-Instruct")
    for size in ("8B", "32B", "30B-A3B"):
        yield f"Qwen3-{size}", replace(_QWEN3_VL[size], name=f"Qwen/Qwen3-{size}", tower=None, context=40_960)
    for size, model in _QWEN3_5.items():
        tower, name = model.tower and replace(model.tower, deepstack=0), f"Qwen3.5-{size}"
        yield name, replace(model, name=f"Qwen/{name}", tower=tower, head_size=256, vocabulary=248_320)


BUILT_IN = dict(_published())
