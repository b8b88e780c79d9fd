"""Upper bounds on the bytes that a pack needs, from a decoder's sizes. `benchmarks.trace budgets` checks them."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlkernels.layout.rules import head_calls, mlp_tiles
from vlkernels.memory.checkpoint_levels import LayerBytes, PackBytes

_FP32 = 4
# Saved for each value that a recurrent layer's projections give: by flash-linear-attention, and by PyTorch's form.
RECURRENT_VALUES = {True: 6, False: 32}
_UNEVEN_EXPERTS = 2  # under expert parallelism a rank may get this many times its share of the tokens
_LARGEST_TOWER, _MAX_FEATURE_LEVELS = {"width": 1152, "mlp": 4304, "depth": 27}, 4  # of any tuned family


@dataclass(frozen=True)
class LayerSizes:
    """A decoder layer's widths, in values for each token on one tensor-parallel rank. Its mixer attends or recurs."""

    width: int
    queries: float  # over all heads; 0 in a recurrent layer
    keys: float
    mlp: float  # one inner activation, over all of a token's experts
    fused_mlp: bool = True  # whether SwiGLU is one kernel
    copies: float = 0  # of a token, for its experts
    other_mixing: float = 0.0  # saved by an output gate or a recurrent layer
    mixer_adapters: float = 0.0  # in bytes: what adapters that are not fused save
    mlp_adapters: float = 0.0
    widest_adapter: float = 0.0  # in bytes: the temporaries of one such
    weight_casts: float = 0.0  # in bytes, and for all tokens together: what autocast saves


@dataclass(frozen=True)
class RankSetup:
    """How a rank runs its layers."""

    element: int = 2  # bytes of an activation
    fused: bool = True  # whether each norm is one kernel
    tiled: bool = True  # whether a checkpointed layer's MLP runs in tiles
    ranks: int = 1  # of context parallelism
    held: float = 1.0  # the part of its tokens that a rank holds between layers, under sequence parallelism
    checkpoints: int = 1  # around each layer or its parts
    autocast: bool = False  # whether the weights are in fp32, and autocast narrows the matrix products to `element`

    @property
    def residual(self) -> int:
        return _FP32 if self.autocast else self.element  # bytes of a value between layers


@dataclass(frozen=True)
class PackFootprint:
    """All that a pack's bytes depend on, apart from its length."""

    layers: Sequence[LayerSizes]
    setup: RankSetup
    fixed: float  # bytes that no length changes
    levels: int  # of features and of their gradients, for each token
    vocabulary: float  # this rank's part; 0 without the head
    fused_head: bool = True
    head_casts: float = 0.0  # in bytes: of the head's weight under autocast

    def of(self, tokens: int, head_tokens: int, chunked: bool = True) -> PackBytes:
        """Bound a rank's `tokens`. The `head_tokens` get log-probs in chunks or, unless `chunked`, whole logits."""
        width, element = self.layers[0].width, self.setup.element
        head = self.vocabulary and head_bytes(head_tokens, self.vocabulary, width, element, chunked, self.fused_head)
        head += self.head_casts
        features = self.levels * tokens * self.setup.held * width * self.setup.residual
        lasting = self.fixed + features + (0 if chunked else head)  # logits that are returned outlive the head
        bounds = {sizes: _layer(sizes, self.setup, tokens) for sizes in set(self.layers)}
        _, checkpointed, uncheckpointed = zip(*bounds.values(), strict=True)
        working = (lasting + max(head if chunked else 0, *layers) for layers in (checkpointed, uncheckpointed))
        return PackBytes([bounds[sizes][0] for sizes in self.layers], *working)


def token_bytes(sizing: PackFootprint) -> float:
    """Size one token's keys and values, in all the layers."""
    return 2 * sum(layer.keys for layer in sizing.layers) * sizing.setup.element


def gathered_bytes(layer: int, table: int, element: int, trained: bool) -> int:
    """Bound what FSDP gathers, from parameter counts: two layers and two tables, with buffers and fp32 gradients."""
    return 2 * (layer + table) * (2 * element + trained * 2 * _FP32)


def megatron_layer(
    width: int,
    queries: int,
    keys: int,
    mlp: float,
    element: int,
    fused_mlp: bool,
    adapted: bool,
    routed: float = 0,
    expert_mlp: int = 0,
    expert_tp: int = 1,
) -> LayerSizes:
    """Size a layer on one TP rank. In a MoE `mlp` is the shared expert's, and `routed` top-k times the held share."""
    copies = _UNEVEN_EXPERTS * routed
    mlp, copies = mlp + copies * expert_mlp, copies * expert_tp
    # An adapter saves its input, and with dropout a mask; it adds to a copy of the output.
    mixer, inner = (adapted * (element + 1) * inputs for inputs in (width + queries, max(1, copies) * width + mlp))
    return LayerSizes(width, queries, keys, mlp, fused_mlp, copies, 0, mixer, inner, adapted * 4 * element * mlp)


def megatron_footprint(
    layers: Sequence[LayerSizes], element: int, ranks: int, held: float, vocabulary: float, patches: int, trained: bool
) -> PackFootprint:
    """Size a stage. `patches` are the tower's chunk, or 0 without one. Megatron has allocated the gradients."""
    fixed = tower_bytes(**_LARGEST_TOWER, patches=patches, element=element, trained=trained)
    levels = bool(patches) * _MAX_FEATURE_LEVELS * (1 + trained)
    return PackFootprint(layers, RankSetup(element, tiled=False, ranks=ranks, held=held), fixed, levels, vocabulary)


def tower_bytes(width: int, mlp: int, depth: int, patches: int, element: int, trained: bool) -> float:
    """Bound one chunk. A trained tower keeps each block's input, and all the activations of one block."""
    return patches * element * ((depth + 40) * width + 8 * mlp if trained else 8 * width + 3 * mlp)


def head_bytes(tokens: int, vocabulary: float, width: int, element: int, chunked: bool, fused: bool) -> float:
    """Bound the head. Log-probs need a chunk of logits and their gradient. Returned logits also get a loss in fp32."""
    at_once = tokens / head_calls(tokens, vocabulary) if chunked else tokens
    return at_once * vocabulary * (2 * element + 3 * _FP32 * (not (chunked and fused))) + 4 * tokens * width * _FP32


def _layer(sizes: LayerSizes, setup: RankSetup, tokens: float) -> tuple[LayerBytes, float, float]:
    """Return what a layer keeps, and its working bytes with a checkpoint and without. Terms are bytes a token."""
    element, hidden = setup.element, setup.residual * sizes.width
    qkv, has_cp = sizes.queries + 2 * sizes.keys, setup.ranks > 1
    # Saved for each value, by the norm of a head and by that of the residual.
    norm, entry_norm = (element, setup.residual) if setup.fused else (_FP32 + 2 * setup.residual,) * 2
    # A norm's input and output. Under autocast, each of three projections may save its own cast of the output.
    entry = sizes.width * (entry_norm * setup.held + element * (3 if setup.autocast else 1))
    inner = setup.residual if sizes.copies else element  # autocast passes over the experts' grouped products

    attention = element * sizes.queries * 1.02  # the log-sum-exp is 4 bytes a head
    mixer = entry + norm * (sizes.queries + sizes.keys) + element * (qkv + sizes.other_mixing) + attention
    mixer += sizes.mixer_adapters + has_cp * element * qkv  # all-to-all leaves a second output, and may repeat keys
    mlp = inner * (sizes.mlp * (3 if sizes.fused_mlp else 4) + 3 * sizes.copies * sizes.width) + sizes.mlp_adapters

    # Kernels sum dq, dk and dv in fp32. The ring also has three blocks of keys and values in transit.
    mixer_gradients = hidden + (element + _FP32) * qkv + element * (sizes.queries + sizes.other_mixing / 2)
    mixer_gradients += has_cp * 2 * sizes.keys * (2 * element + 2 * _FP32) + sizes.widest_adapter
    mlp_gradients = inner * (3 * sizes.mlp + 3 * sizes.copies * sizes.width) + sizes.widest_adapter
    tiles = mlp_tiles(tokens, int(sizes.copies * sizes.width or sizes.mlp)) if setup.tiled else 1
    slack = (not setup.fused) * 3 * _FP32 * sizes.width

    working = mixer + max(mixer_gradients, entry + 2 * hidden + (mlp + mlp_gradients) / max(tiles, 1)) + slack
    working_uncheckpointed = max(mixer_gradients, 2 * hidden + mlp_gradients) + slack
    kept = LayerBytes(
        tokens * hidden * setup.held * setup.checkpoints,
        tokens * attention,
        tokens * (mixer + entry + mlp) + sizes.weight_casts,
    )
    return kept, tokens * working + sizes.weight_casts, tokens * working_uncheckpointed
