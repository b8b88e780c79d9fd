"""The activations of a decoder layer under Transformers, with vlkernels' fused ops or without."""

from typing import NamedTuple

from vlkernels.planner.activations import attention_backward_bytes, live_share, tiles_of
from vlkernels.planner.checkpointing import Kept, Retention, fetched_bytes, kept_bytes
from vlkernels.planner.layouts import Layout, Work, ulysses_size
from vlkernels.planner.parts import BF16
from vlkernels.planner.run import Run


class _Part(NamedTuple):
    """A layer's mixer or its MLP, each with the norm before it."""

    saved: float  # for backward
    backward: float  # the most in all, with the gradient that comes in


class Backward(NamedTuple):
    """The decoder's bytes during one layer's backward."""

    in_mlp: float
    in_mixer: float
    after: float
    has_tiles: bool


class Layers:
    """Those of one pack on one rank."""

    def __init__(self, run: Run, layout: Layout, work: Work, retention: Retention) -> None:
        self._model, self._choice, self._live = run.model, retention.choice, live_share(run, work)
        tokens, self._tiles = work.tokens / layout.cp, tiles_of(run, layout, work)
        self.hidden = hidden = BF16 * tokens * run.model.width
        self._attention, self._recurrence = _attention(run, layout, tokens), _recurrence(run, layout, tokens)
        self._tiled = mlp = _mlp(run, tokens)
        if self._tiles > 1 or (retention.budget is not None and not run.model.experts):  # even one tile saves work
            self._tiled = _Part(2 * hidden, 4 * hidden + (mlp.backward - 2 * hidden) / self._tiles)
        self._whole = whole = self._tiled if retention.budget is None else mlp
        output = BF16 * tokens * run.model.q_width
        self._kept = Kept(hidden, output, self._attention.saved + whole.saved, self._recurrence.saved + whole.saved)

    def kept_below(self, layer: int) -> float:
        return kept_bytes(self._model, self._choice, self._kept, layer)

    def kept_in_all(self) -> float:
        """The last layer goes on with the scored rows alone, once it has the keys and values."""
        model, choice, kept = self._model, self._choice, self._kept
        narrowed = kept.attention * (model.layers > choice.without_attention)
        if model.layers > choice.recomputed:
            narrowed = kept.whole - self.hidden * (2 + 3 * model.kv_width / model.width)
        return self.kept_below(model.layers) - (1 - self._live) * narrowed + self.hidden

    def fullest(self) -> set[int]:
        """The last layers of each kind, kept whole and recomputed, and the first."""
        last, recomputed = self._model.layers - 1, self._choice.recomputed
        return {layer for layer in (last, last - 1, last - 2, recomputed - 1, recomputed - 2, 0) if layer >= 0}

    def backward(self, layer: int) -> Backward:
        below = self.kept_below(layer) + fetched_bytes(self._choice, self._kept, layer)
        mixer = self._attention if self._model.attends(layer) else self._recurrence
        mlp = self._tiled if layer < self._choice.recomputed else self._whole
        share = self._live if layer == self._model.layers - 1 else 1
        in_mlp, in_mixer = below + share * (mixer.saved + mlp.backward), below + share * mixer.backward
        return Backward(in_mlp, in_mixer, below + self.hidden, mlp is self._tiled and self._tiles > 1)


def _norm(run: Run) -> int:
    """Saved for each value: the input and the output. Stock has the input in fp32, and if trained, normalised too."""
    return 2 if run.packed else 3 if run.lora_rank else 4


def _attention(run: Run, layout: Layout, tokens: float) -> _Part:
    """q and k before and after their norm and rotation, v and the output. A gate adds its sigmoid and the product."""
    model, column = run.model, BF16 * tokens
    saved = column * (_norm(run) * model.width + (_norm(run) + 1) * (model.q_width + model.kv_width))
    saved += column * (3 * model.gate_width + (run.packed and ulysses_size(run, layout) > 1) * model.q_width)
    inputs = column * model.width * (2 - run.packed)
    return _Part(saved, saved + inputs + attention_backward_bytes(run, layout, tokens))


def _recurrence(run: Run, layout: Layout, tokens: float) -> _Part:
    """The channels before and after the convolution, and the values around the gated norm. Stock's works in fp32."""
    if (net := run.model.recurrent) is None:
        return _Part(0, 0)
    column = BF16 * tokens
    saved = column * (_norm(run) * run.model.width + 2 * net.channels + (4 if run.packed else 8) * net.value_width)
    exchanged = (layout.cp > 1) * net.channels
    return _Part(
        saved, saved + column * (run.model.width + (exchanged + net.value_width if run.packed else 5 * net.value_width))
    )


def _mlp(run: Run, tokens: float) -> _Part:
    model, column = run.model, BF16 * tokens
    routed, wide = bool(model.experts) * model.experts_per_token * model.width, model.active_mlp_width
    fused = run.packed and not model.experts
    saved = column * (_norm(run) * model.width + (4 - fused) * wide + 3 * routed)
    return _Part(saved, saved + column * ((2 - run.packed) * model.width + (routed or 2 * wide)))
