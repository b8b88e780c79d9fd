"""A model's sizes, as the planner counts them. Each family's `published.py` fills them in, without torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vlkernels.models.config_json import ConfigSection

Size = tuple[int, int]  # height and width, in pixels


def rounded_size(size: Size, side: int, min_pixels: float, max_pixels: float, frames: int = 1) -> Size:
    """Round a size to whole tokens of `side` pixels, and scale it if all the frames' area is then out of bounds."""
    pixels, (rows, columns) = frames * math.prod(size), (round(length / side) for length in size)
    if frames * rows * columns * side**2 > max_pixels:
        rows, columns = (max(1, math.floor(length / math.sqrt(pixels / max_pixels) / side)) for length in size)
    elif frames * rows * columns * side**2 < min_pixels:
        rows, columns = (math.ceil(length * math.sqrt(min_pixels / pixels) / side) for length in size)
    return rows * side, columns * side


class ProcessorRules(NamedTuple):
    """How a family's published processor turns frames into tokens."""

    min_clip_pixels: int  # of all a video's frames together
    max_clip_pixels: int
    min_image_pixels: int
    max_image_pixels: int
    fps: float  # at which it samples
    image_marks: int  # the tokens around an image's features
    video_marks: Callable[[int, int, float], int]  # the same for a video, from (pairs, frames in a pair, fps)
    resized: Callable[[Size, int, int, int, int], Size]  # from (source, token side, frames, min and max pixels)
    bounds_each_frame: bool = False  # or the clip's pixels are those of all its frames together


@dataclass(frozen=True)
class TowerSizes:
    depth: int
    width: int
    mlp_width: int
    deepstack: int  # further levels of features, each with a merger of its own
    positions: int  # rows of the position embedding
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    pair: int  # frames in a patch
    processor: ProcessorRules
    linear_modules: tuple[str, ...]  # as LoRA targets
    attribute: str = "visual"  # in its modules' names
    splits_under_bridge: bool = True  # over TP, in Megatron-Bridge
    mlp_matrices: int = 2  # 3 if the MLP is gated
    full_blocks: int | None = None  # that attend over a whole frame pair, if the others attend in windows
    window_patches: int = 0

    def keys_seen(self, patches: float) -> float:
        """Count the keys of a query in the mean block, in a frame pair of so many patches."""
        full = self.depth if self.full_blocks is None else self.full_blocks
        return (full * patches + (self.depth - full) * min(patches, self.window_patches)) / self.depth

    @cached_property
    def patch_width(self) -> int:
        return 3 * self.pair * self.patch**2

    @cached_property
    def token_side(self) -> int:
        return self.patch * self.merge

    @cached_property
    def block_parameters(self) -> int:
        return 4 * self.width**2 + self.mlp_matrices * self.width * self.mlp_width

    def merger_parameters(self, out_width: int) -> int:
        merged = self.merge**2 * self.width
        return (1 + self.deepstack) * merged * (merged + out_width)

    def parameters(self, out_width: int) -> int:
        mergers = self.merger_parameters(out_width)
        return self.depth * self.block_parameters + mergers + (self.patch_width + self.positions) * self.width

    def adapter_parameters(self, out_width: int, rank: int) -> int:
        mergers = (1 + self.deepstack) * (3 * self.merge**2 * self.width + out_width)
        return rank * (self.depth * (6 * self.width + self.mlp_matrices * (self.width + self.mlp_width)) + mergers)


@dataclass(frozen=True)
class DeltaNetSizes:
    """Gated delta nets. The attention layers between them have an output gate."""

    value_heads: int
    key_heads: int
    key_size: int
    value_size: int
    kernel: int  # of the convolution
    interval: int  # the last of every so many layers attends
    linear_modules: tuple[str, ...]  # as LoRA targets

    @cached_property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @cached_property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width  # the convolution's queries, keys and values

    @cached_property
    def projected(self) -> int:
        return self.channels + self.value_width + 2 * self.value_heads  # with the gate, and each head's decay and rate


class Quantization(NamedTuple):
    """How a checkpoint stores the linear weights of its decoder's layers."""

    method: str
    bits: float | None  # for each weight, with its share of the scales; None if the config does not say


@dataclass(frozen=True)
class ModelSizes:
    """Counts of parameters leave out norms and biases, which are under 0.1% of them."""

    name: str  # a hub name or a folder, as a trainer takes it
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int  # of one expert, in a MoE
    head_size: int
    vocabulary: int
    context: int  # in tokens
    tower: TowerSizes | None = None
    tied: bool = False
    experts: int = 0
    experts_per_token: int = 1
    shared_width: int = 0  # of an expert that every token takes
    recurrent: DeltaNetSizes | None = None
    quantization: Quantization | None = None
    runs_on_megatron: bool = True
    is_generic: bool = False  # or of a tuned family
    has_unknown_tower: bool = False  # a generic model's, whose sizes mean nothing without its code

    def attending(self, layers: int) -> int:
        """Count the attention layers among the first `layers`."""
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
        return self.experts_per_token * self.mlp_width + self.shared_width  # over all of a token's experts

    @cached_property
    def attention_parameters(self) -> int:
        return self.width * (2 * self.q_width + self.gate_width + 2 * self.kv_width)

    @cached_property
    def recurrent_parameters(self) -> int:
        net = self.recurrent
        return self.width * (net.projected + net.value_width) + net.channels * net.kernel if net else 0

    @cached_property
    def mlp_parameters(self) -> int:
        return 3 * self.width * self.mlp_width  # of one expert, in a MoE

    @cached_property
    def feed_forward_parameters(self) -> int:
        """Count a layer's MLP, or all its experts and their gates."""
        gates = self.experts + bool(self.shared_width)
        return max(1, self.experts) * self.mlp_parameters + self.width * (3 * self.shared_width + gates)

    @cached_property
    def max_layer_parameters(self) -> int:
        return max(self.attention_parameters, self.recurrent_parameters) + self.feed_forward_parameters

    @cached_property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width

    @cached_property
    def tower_parameters(self) -> int:
        return self.tower.parameters(self.width) if self.tower else 0

    @cached_property
    def state_values(self) -> int:
        """Count one sequence's recurrent state, over all the layers."""
        net = self.recurrent
        return (self.layers - self.attention_layers) * net.value_width * net.key_size if net else 0

    @cached_property
    def layers_parameters(self) -> int:
        mixers = self.attention_layers * self.attention_parameters
        mixers += (self.layers - self.attention_layers) * self.recurrent_parameters
        return mixers + self.layers * self.feed_forward_parameters

    @cached_property
    def parameters(self) -> int:
        return self.layers_parameters + (2 - self.tied) * self.embedding_parameters + self.tower_parameters


class Published(NamedTuple):
    """What the planner knows of a family."""

    models: dict[str, ModelSizes]  # by their short names
    find: Callable[[str], ModelSizes | None]  # by a name as a user may type it
    read_config: Callable[[ConfigSection], ModelSizes]
