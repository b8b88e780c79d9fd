"""A gated delta net over a pack. Each segment goes on from its parent's final state and last convolution inputs.

Under context parallelism a rank runs every token of some heads, so neither of those ever crosses ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.functional import softplus

from vlkernels.distributed.head_exchange import HeadExchange
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.layout.transfers import to_device
from vlkernels.layout.tree_levels import levels_of
from vlkernels.ops.delta_net import convolve, delta_rule
from vlkernels.ops.dtypes import sum_dtype
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.architecture import DeltaNet
from vlkernels.packing.shard import Shard


class DeltaInputs(NamedTuple):
    qkv: Tensor  # [tokens, channels] before the convolution: all queries, all keys, all values
    g: Tensor  # [tokens, value heads] the log of the decay
    beta: Tensor  # [tokens, value heads]
    weight: Tensor  # [channels, kernel] the convolution's


class DeltaWeights(Protocol):
    """What every library's gated delta net holds under these names."""

    A_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    conv1d: nn.Conv1d


def delta_inputs(module: DeltaWeights, qkv: Tensor, a: Tensor, b: Tensor) -> DeltaInputs:
    """Turn a layer's projections, [tokens, ...], into the inputs of its recurrence."""
    wide = sum_dtype(qkv.dtype)
    log_decay = -module.A_log.to(wide).exp() * softplus(a.to(wide) + module.dt_bias)
    return DeltaInputs(qkv, log_decay, b.sigmoid(), module.conv1d.weight.squeeze(1))


class DeltaState(NamedTuple):
    """All that a layer remembers of some sequences."""

    matrix: Tensor  # [sequences, value heads, key dim, value dim] in fp32
    history: Tensor  # [sequences, kernel - 1, channels] the last tokens' `qkv`


class Recurrence:
    """One rank's part of the recurrent layers over one pack. Built once and used by every layer."""

    def __init__(self, shard: Shard, net: DeltaNet) -> None:
        self._shard, self._net, self._backend = shard, net, shard.backend
        self._levels = levels = levels_of(shard.pack.segments, shard.pack.parents, net.kernel - 1)
        rows, device, comm = len(levels.rows), shard.device, shard.parallelism.cp
        self._bundles = bundle_count(net, shard.parallelism.cp_size)
        self._exchange = HeadExchange(comm, self._bundles, shard.owners, levels.rows, device) if comm else None
        self._reorder = None
        if comm is None and (levels.rows != np.arange(rows)).any():
            self._reorder = RowMap(levels.rows, rows, device), RowMap(np.argsort(levels.rows), rows, device)
        # A level holds the segments at one depth of the tree, which run as one batch.
        self._lengths = [length for level in levels.lengths for length in level]
        self._history = RowMap(levels.before.ravel(), rows, device)
        self._parents = [
            RowMap(parents, len(above), device) for parents, above in zip(levels.parents, levels.lengths, strict=False)
        ]

    @torch.compiler.disable
    def __call__(self, inputs: DeltaInputs, start: DeltaState | None = None) -> Tensor:
        """Return [shard.rows, value heads, value dim]. A pack of roots alone may go on from a `start` for each."""
        return self._run(inputs, start)[0]

    def with_state(self, inputs: DeltaInputs, rows: Ints) -> tuple[Tensor, DeltaState]:
        """Also return the state after each of these tokens, which end segments of the pack. Every rank gets it all."""
        out, x, finals = self._run(inputs)
        levels, net, device = self._levels, self._net, self._shard.device
        last_tokens = levels.rows[offsets_of(np.array(self._lengths))[1:] - 1].tolist()
        segments = np.array([last_tokens.index(row) for row in rows], dtype=np.int64)
        history = place_rows(x.flatten(1), RowMap(levels.last[segments].ravel(), len(x), device), self._backend)
        matrix = torch.cat(finals)[to_device(segments, device)]
        if self._exchange is not None:
            gather, shares = self._shard.parallelism.gather, self._exchange.shares
            heads = (shares * net.value_heads // self._bundles).tolist()
            matrix = gather(matrix.transpose(0, 1).contiguous(), heads).transpose(0, 1)
            channels = _bundled(torch.arange(inputs.qkv.shape[1], device="cpu")[None], net, self._bundles).numpy()
            _, firsts = np.unique(channels, return_index=True)
            history = gather(history.T, (shares * x.shape[2]).tolist())[to_device(firsts, device)].T
        return out, DeltaState(matrix, history.unflatten(0, (len(rows), net.kernel - 1)))

    def _run(self, inputs: DeltaInputs, start: DeltaState | None = None) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the output and, for this rank's bundles, the convolution's inputs and each level's final states."""
        net, backend = self._net, self._backend
        x, gates, weight = self._spread(inputs)
        heads = x.shape[1] * net.value_heads // self._bundles
        state = x.new_zeros(
            (len(self._levels.lengths[0]), heads, net.key_dim, net.value_dim), dtype=sum_dtype(gates.dtype)
        )
        if not heads:  # its backward must still reach the exchanges, and give the weight a gradient
            zero = x.sum() + gates.sum() + weight.sum()
            finals = [zero.to(state.dtype).expand(len(self._lengths), *state.shape[1:])]
            return self._collect(zero.to(x.dtype).expand(len(x), 0, net.value_dim), 0), x, finals

        history = place_rows(x.flatten(1), self._history, backend).view(len(self._lengths), net.kernel - 1, len(weight))
        if start is not None:
            state, history = self._own_part(start, x.dtype)
        mixed = convolve(x.flatten(1), weight, history, self._lengths, backend).view(x.shape)
        sizes, outs, finals = [sum(level) for level in self._levels.lengths], [], []
        for lengths, parents, rows, level_gates in zip(
            self._levels.lengths, [None, *self._parents], mixed.split(sizes), gates.split(sizes), strict=True
        ):
            if parents is not None:
                state = place_rows(state.flatten(1), parents, backend).unflatten(1, state.shape[1:])
            g, beta = level_gates.reshape(len(rows), heads, 2).unbind(2)
            out, state = _rule(rows, g, beta.to(x.dtype), state, lengths, backend)
            outs.append(out)
            finals.append(state)
        return self._collect(torch.cat(outs), x.shape[1]), x, finals

    def _own_part(self, start: DeltaState, dtype: torch.dtype) -> DeltaState:
        """Take this rank's heads and channels from a whole state."""
        assert len(self._levels.lengths) == 1, "only roots have a start"
        matrix, history = start.matrix, start.history.to(dtype)
        if self._exchange is None:
            return DeltaState(matrix, history)
        mine = self._exchange.mine
        bundled = _bundled(history.flatten(0, 1), self._net, self._bundles)[mine]
        history = rearrange(bundled, "u (s t) c -> s t (u c)", s=len(matrix))
        return DeltaState(matrix.unflatten(1, (self._bundles, -1))[:, mine].flatten(1, 2).contiguous(), history)

    def _spread(self, inputs: DeltaInputs) -> tuple[Tensor, Tensor, Tensor]:
        """Return `qkv` and the gates as [all tokens by level, this rank's bundles, width], and their weight."""
        qkv, gates = inputs.qkv, torch.stack([inputs.g, inputs.beta.to(inputs.g.dtype)], dim=2).flatten(1)
        if self._exchange is None:
            if self._reorder:
                qkv, gates = (place_rows(x, self._reorder[0], self._backend) for x in (qkv, gates))
            return qkv[:, None], gates[:, None], inputs.weight
        x = self._exchange.split(_bundled(qkv, self._net, self._bundles), self._backend)
        gates = self._exchange.split(rearrange(gates, "t (u c) -> u t c", u=self._bundles), self._backend)
        return x, gates, _bundled(inputs.weight.T, self._net, self._bundles)[self._exchange.mine].mT.flatten(0, 1)

    def _collect(self, out: Tensor, bundles: int) -> Tensor:
        """Undo `_spread` for the output."""
        net = self._net
        if self._exchange is not None:
            width = net.value_heads // self._bundles * net.value_dim
            out = self._exchange.join(out.reshape(len(out), bundles, width), self._backend)
        elif self._reorder:
            out = place_rows(out.flatten(1), self._reorder[1], self._backend)
        return out.reshape(len(out), net.value_heads, net.value_dim)


def bundle_count(net: DeltaNet, ranks: int) -> int:
    """Choose into how many equal bundles the heads are split, so that the busiest rank gets the fewest channels.

    A bundle has whole key heads with their value heads, or a copy of one key head with some of its value heads.
    """

    def busiest(count: int) -> int:
        width = 2 * max(1, net.key_heads // count) * net.key_dim + net.value_heads // count * net.value_dim
        return -(-count // ranks) * width

    divisors = [count for count in range(1, net.value_heads + 1) if net.value_heads % count == 0]
    return min((count for count in divisors if net.key_heads % count == 0 or count % net.key_heads == 0), key=busiest)


def _bundled(qkv: Tensor, net: DeltaNet, bundles: int) -> Tensor:
    """Take [tokens, channels] to [bundles, tokens, a bundle's queries, keys and values]."""
    keys, copies = net.key_heads * net.key_dim, max(1, bundles // net.key_heads)
    q, k, v = qkv.split([keys, keys, net.value_heads * net.value_dim], dim=1)
    q, k = (repeat(x, "t (u c) -> (u n) t c", u=bundles // copies, n=copies) for x in (q, k))
    return torch.cat([q, k, rearrange(v, "t (u c) -> u t c", u=bundles)], dim=2)


def _rule(
    mixed: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int], backend: str
) -> tuple[Tensor, Tensor]:
    """Run the delta rule on the convolution's output, [tokens, bundles, width]."""
    (rows, bundles, width), (_, heads, key_dim, value_dim) = mixed.shape, state.shape
    values = heads // bundles * value_dim
    q, k, v = mixed.split([(width - values) // 2] * 2 + [values], dim=2)
    q, k, v = q.reshape(rows, -1, key_dim), k.reshape(rows, -1, key_dim), v.reshape(rows, heads, value_dim)
    return delta_rule(q, k, v, g, beta, state, lengths, backend)
