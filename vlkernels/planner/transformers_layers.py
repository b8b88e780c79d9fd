"""The activations of a decoder layer under Transformers, with vlkernels' fused ops or without."""

from typing import NamedTuple

from vlkernels.planner.activations import attention_backward_bytes, last_layer_share, mlp_tile_count
from vlkernels.planner.checkpointing import KeptBytes, KeptLayers, fetched_bytes, kept_bytes, unfused_adapter_bytes
from vlkernels.planner.layouts import RankLayout, RankWork, ulysses_size
from vlkernels.planner.run import BF16, RunSpec


class _Sublayer(NamedTuple):
    """A layer's mixer or its MLP, each with the norm before it."""

    saved: float  # for backward
    backward: float  # the most in all, with the gradient that comes in


class BackwardBytes(NamedTuple):
    """The decoder's bytes during one layer's backward."""

    in_mlp: float
    in_mixer: float
    after: float
    has_tiles: bool


class LayerActivations:
    """The bytes that the layers keep and need for one pack on one rank."""

    def __init__(self, run: RunSpec, layout: RankLayout, work: RankWork, checkpoints: KeptLayers) -> None:
        self._model, self._choice, self._last_share = run.model, checkpoints.choice, last_layer_share(run, work)
        tokens, self._tiles = work.tokens / layout.cp, mlp_tile_count(run, layout, work)
        self.hidden = hidden = BF16 * tokens * run.model.width
        self._attention, self._recurrence = _attention(run, layout, tokens), _recurrence(run, layout, tokens)
        self._tiled = mlp = _mlp(run, tokens)
        if self._tiles > 1 or (checkpoints.budget is not None and run.fused and not run.model.experts):  # even one tile
            self._tiled = _Sublayer(2 * hidden, 4 * hidden + (mlp.backward - 2 * hidden) / self._tiles)
        self._plain = plain = self._tiled if checkpoints.budget is None else mlp
        output = BF16 * tokens * run.model.q_width
        saved = self._attention.saved + plain.saved, self._recurrence.saved + plain.saved
        self._kept = KeptBytes(hidden, output, *saved)

    def kept_below(self, layer: int) -> float:
        return kept_bytes(self._model, self._choice, self._kept, layer)

    def kept_in_all(self) -> float:
        """Sum what all layers keep. The last goes on with the loss tokens alone, once it has the keys and values."""
        model, choice, kept = self._model, self._choice, self._kept
        narrowed = kept.attention * (model.layers > choice.without_attention)
        if model.layers > choice.recomputed:
            narrowed = kept.uncheckpointed - self.hidden * (2 + 3 * model.kv_width / model.width)
        return self.kept_below(model.layers) - (1 - self._last_share) * narrowed + self.hidden

    def fullest(self) -> set[int]:
        """List the layers whose backward can be the peak: the last with a checkpoint and without, and the first."""
        last, recomputed = self._model.layers - 1, self._choice.recomputed
        return {layer for layer in (last, last - 1, last - 2, recomputed - 1, recomputed - 2, 0) if layer >= 0}

    def backward(self, layer: int) -> BackwardBytes:
        below = self.kept_below(layer) + fetched_bytes(self._choice, self._kept, layer)
        mixer = self._attention if self._model.attends(layer) else self._recurrence
        mlp = self._tiled if layer < self._choice.recomputed else self._plain
        share = self._last_share if layer == self._model.layers - 1 else 1
        in_mlp, in_mixer = below + share * (mixer.saved + mlp.backward), below + share * mixer.backward
        return BackwardBytes(in_mlp, in_mixer, below + self.hidden, mlp is self._tiled and self._tiles > 1)


def _norm(run: RunSpec) -> int:
    """Count a norm's saved bf16 copies: input and output. Stock has the input in fp32, and if trained, normalised."""
    return 2 if run.fused else 3 if run.lora_rank else 4


def _attention(run: RunSpec, layout: RankLayout, tokens: float) -> _Sublayer:
    """It saves q and k around their norm and rotation, v and the output. A gate adds its sigmoid and product."""
    model, column = run.model, BF16 * tokens
    saved = column * (_norm(run) * model.width + (_norm(run) + 1) * (model.q_width + model.kv_width))
    saved += column * (3 * model.gate_width + (run.packed and ulysses_size(run, layout) > 1) * model.q_width)
    saved += tokens * unfused_adapter_bytes(run)[0]
    inputs = column * model.width * (2 - run.packed)
    return _Sublayer(saved, saved + inputs + attention_backward_bytes(run, layout, tokens))


def _recurrence(run: RunSpec, layout: RankLayout, tokens: float) -> _Sublayer:
    """It saves the channels around the convolution, and the values around the gated norm, which stock has in fp32."""
    if (net := run.model.recurrent) is None:
        return _Sublayer(0, 0)
    column = BF16 * tokens
    saved = column * (_norm(run) * run.model.width + 2 * net.channels + (4 if run.packed else 8) * net.value_width)
    exchanged = (layout.cp > 1) * net.channels
    gradients = run.model.width + (exchanged + net.value_width if run.packed else 5 * net.value_width)
    return _Sublayer(saved, saved + column * gradients)


def _mlp(run: RunSpec, tokens: float) -> _Sublayer:
    model, column = run.model, BF16 * tokens
    routed, wide = bool(model.experts) * model.experts_per_token * model.width, model.active_mlp_width
    fused = run.fused and not model.experts
    saved = column * (_norm(run) * model.width + (4 - fused) * wide + 3 * routed)
    saved += tokens * unfused_adapter_bytes(run)[1]
    return _Sublayer(saved, saved + column * ((2 - run.packed) * model.width + (routed or 2 * wide)))
