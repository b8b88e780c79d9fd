"""A gated delta net's convolution and recurrence in plain PyTorch, over sequences laid end to end.

Per head, with unit queries and keys, the rule takes a state S of [key dim, value dim] through

    S <- exp(g) S;    S <- S + beta k^T (v - k S);    out = q S / sqrt(key dim)

Within a chunk of tokens, the rows `beta (v - k S)` solve one triangular system. So only the chunks are run in turn.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.spans import enumerate_runs, offsets_of
from vlkernels.layout.transfers import to_device
from vlkernels.ops.dtypes import sum_dtype

CHUNK = 64
_NORM_EPS = 1e-6
_BLOCK_VALUES = 2**23  # of `x` or `v` that are worked on at once. The rule takes about 100 bytes for each.


def convolve(x: Tensor, weight: Tensor, history: Tensor, lengths: Sequence[int]) -> Tensor:
    out = x.new_empty(x.shape)
    for part in _channel_blocks(x):
        _, mixed, places, _ = _convolution(x[:, part], weight[part], history[..., part], lengths)
        out[:, part] = torch.nn.functional.silu(mixed.index_select(0, places).to(x.dtype), inplace=True)
    return out


def convolve_backward(
    dout: Tensor, x: Tensor, weight: Tensor, history: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dweight, dhistory = (one.new_empty(one.shape) for one in (x, weight, history))
    for part in _channel_blocks(x):
        rows, mixed, places, history_places = _convolution(x[:, part], weight[part], history[..., part], lengths)
        dsilu = torch.ops.aten.silu_backward(dout[:, part], mixed.index_select(0, places).to(x.dtype))
        dmixed, drows = mixed.zero_().index_copy_(0, places, dsilu.to(mixed.dtype)), torch.zeros_like(rows)
        for tap, column in enumerate(weight[part].T.to(rows.dtype).contiguous()):
            drows[tap : tap + len(dmixed)].addcmul_(dmixed, column)
            dweight[part, tap] = (dmixed * rows[tap : tap + len(dmixed)]).sum(0)
        dx[:, part] = drows[history.shape[1] :].index_select(0, places)
        dhistory.flatten(0, 1)[:, part] = drows[history_places]
    return dx, dweight, dhistory


def _channel_blocks(x: Tensor) -> list[slice]:
    size = max(1, _BLOCK_VALUES // len(x))
    return [slice(start, start + size) for start in range(0, x.shape[1], size)]


def _convolution(x: Tensor, weight: Tensor, history: Tensor, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    """Each sequence behind its history; the sum over each window of those; where each token's and history starts."""
    reach = history.shape[1]
    places, history_places = _windows(tuple(lengths), reach, x.device)
    rows = x.new_empty((len(x) + len(history_places), x.shape[1]))
    rows[reach:].index_copy_(0, places, x)
    rows = rows.index_copy_(0, history_places, history.flatten(0, 1)).to(sum_dtype(x.dtype))
    mixed = rows.new_zeros((len(rows) - reach, x.shape[1]))
    for tap, column in enumerate(weight.T.to(rows.dtype).contiguous()):
        mixed.addcmul_(rows[tap : tap + len(mixed)], column)
    return rows, mixed, places, history_places


@lru_cache(maxsize=16)
def _windows(lengths: tuple[int, ...], reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    sequence, _ = enumerate_runs(np.array(lengths))
    histories = offsets_of(np.array(lengths) + reach)[:-1, None] + np.arange(reach)
    return to_device(np.arange(len(sequence)) + reach * sequence, device), to_device(histories.ravel(), device)


@lru_cache(maxsize=16)
class _Chunks:
    """All first chunks, then all second ones, and so on. Longer sequences come first, so those that go on lead."""

    def __init__(self, lengths: tuple[int, ...], device: torch.device) -> None:
        self.size = min(CHUNK, max(lengths))
        sizes = np.array(lengths)
        order = np.argsort(-sizes, kind="stable")
        bounds = offsets_of(np.bincount(enumerate_runs(-(-sizes // self.size))[1]))
        sequence, place = enumerate_runs(sizes)
        chunk = bounds[place // self.size] + np.argsort(order)[sequence]
        self.count, self.steps = int(bounds[-1]), [slice(*pair) for pair in pairwise(bounds.tolist())]
        self.order, self.ranks = to_device(order, device), to_device(np.argsort(order), device)
        self._chunk, self._place = to_device(chunk, device), to_device(place % self.size, device)

    def cut(self, x: Tensor) -> Tensor:
        """[tokens, heads, dim] -> [chunks, heads, size, dim]. The zeros past a sequence's end leave its state alone."""
        chunks = x.new_zeros((self.count, x.shape[1], self.size, x.shape[2]))
        chunks[self._chunk, :, self._place] = x
        return chunks

    def join(self, chunks: Tensor) -> Tensor:
        return chunks[self._chunk, :, self._place]


class _Rule:
    """The forward's intermediate values, each as [chunks, value heads, ...], in the state's dtype."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int]
    ) -> None:
        self.chunks = chunks = _Chunks(tuple(lengths), q.device)
        wide, copies = state.dtype, v.shape[1] // k.shape[1]
        self.q = chunks.cut(unit_length(q.to(wide))[0] * q.shape[2] ** -0.5).repeat_interleave(copies, 1)
        self.k = chunks.cut(unit_length(k.to(wide))[0]).repeat_interleave(copies, 1)
        self.v, self.beta, g = (chunks.cut(x.to(wide)) for x in (v, beta[..., None], g[..., None]))
        g = g.cumsum(2)
        self.decay = (g - g.mT).tril_().exp_().tril_()  # from each token of a chunk to each later one
        self.since_start, self.until_end = g.exp(), (g[:, :, -1:] - g).exp()
        self.across = self.since_start[:, :, -1:]
        self.overlaps = (self.k @ self.k.mT * self.decay).tril_(-1)
        self.scores = self.q @ self.k.mT * self.decay
        identity = torch.eye(chunks.size, dtype=sum_dtype(wide), device=q.device)
        system = (self.beta * self.overlaps).to(identity.dtype)
        self.inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True).to(wide)
        self.reads = self.inverse @ (self.beta * self.since_start * self.k)
        self.writes = self.until_end * self.k
        self.updates = self.inverse @ (self.beta * self.v)
        self.states = state.new_empty((chunks.count, *state.shape[1:]))  # before each chunk
        running = state[chunks.order]
        for step in chunks.steps:
            self.states[step] = current = running[: step.stop - step.start]
            updates = self.updates[step].sub_(self.reads[step] @ current)
            current.mul_(self.across[step]).add_(self.writes[step].mT @ updates)
        self.final = running[chunks.ranks]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    out, state = v.new_empty(v.shape), state.clone(memory_format=torch.contiguous_format)
    for rows, sequences, within in _token_blocks(v, lengths):
        rule = _Rule(q[rows], k[rows], v[rows], g[rows], beta[rows], state[sequences], within)
        out[rows] = rule.chunks.join(rule.since_start * (rule.q @ rule.states) + rule.scores @ rule.updates)
        state[sequences] = rule.final
    return out, state


def delta_rule_backward(
    dout: Tensor,
    dfinal: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    lengths: Sequence[int],
) -> list[Tensor]:
    blocks, state, starts = list(_token_blocks(v, lengths)), state.clone(), []
    for rows, sequences, within in blocks:
        starts.append(state[sequences].clone())
        if len(starts) < len(blocks):
            state[sequences] = _Rule(q[rows], k[rows], v[rows], g[rows], beta[rows], starts[-1], within).final
    gradients = [x.new_empty(x.shape) for x in (q, k, v, g, beta)]
    dstate = dfinal.clone(memory_format=torch.contiguous_format)
    for rows, sequences, within in reversed(blocks):
        rule = _Rule(q[rows], k[rows], v[rows], g[rows], beta[rows], starts.pop(), within)
        *parts, dstate[sequences] = _block_backward(rule, dout[rows], dstate[sequences], q[rows], k[rows])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[rows] = part
    return [*gradients, dstate]


def _token_blocks(v: Tensor, lengths: Sequence[int]) -> Iterator[tuple[slice, slice, list[int]]]:
    """Each block's rows, the sequences that have some of those, and how many."""
    size, bounds = CHUNK * max(1, _BLOCK_VALUES // v.shape[1:].numel() // CHUNK), offsets_of(np.array(lengths))
    for start in range(0, len(v), size):
        within = np.diff(bounds.clip(start, start + size))
        first, last = np.flatnonzero(within)[[0, -1]].tolist()
        yield slice(start, start + size), slice(first, last + 1), within[first : last + 1].tolist()


def _block_backward(rule: _Rule, dout: Tensor, dfinal: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    chunks, wide = rule.chunks, dfinal.dtype
    dout = chunks.cut(dout.to(wide))
    dupdates, dstates = rule.scores.mT @ dout, (rule.since_start * rule.q).mT @ dout
    dafter, running = torch.empty_like(rule.states), dfinal[chunks.order]  # of the state after each chunk
    for step in reversed(chunks.steps):
        dafter[step] = current = running[: step.stop - step.start]
        total = dupdates[step].add_(rule.writes[step] @ current)
        current.mul_(rule.across[step]).add_(dstates[step]).sub_(rule.reads[step].mT @ total)

    # The updates solve (1 + beta overlaps) updates = beta errors, where errors = v - since_start k states.
    dsystem = rule.inverse.mT @ dupdates
    dv = rule.beta * dsystem
    dscores, doverlaps = dout @ rule.updates.mT, -(dsystem @ rule.updates.mT)
    dq = rule.since_start * (dout @ rule.states.mT)
    dread = -rule.since_start * (dsystem @ rule.states.mT)  # of k in the errors, but for beta
    dwritten = rule.until_end * (rule.updates @ dafter.mT)
    read, written, overlapped = _dot(dread, rule.k), _dot(dwritten, rule.k), doverlaps * rule.overlaps
    dbeta = _dot(dsystem, rule.v) + read + overlapped.sum(3, keepdim=True)

    ddecay = dscores * rule.scores + rule.beta * overlapped
    dg = (ddecay - ddecay.mT).sum(3, keepdim=True) + _dot(dq, rule.q) + rule.beta * read - written
    dg[:, :, -1:] += written.sum(2, keepdim=True) + rule.across * (dafter * rule.states).sum((2, 3), keepdim=True)
    dg = dg.flip(2).cumsum(2).flip(2)

    dscores, doverlaps = dscores * rule.decay, (rule.beta * doverlaps * rule.decay).tril_(-1)
    dq = (dq + dscores @ rule.k) * q.shape[2] ** -0.5
    dk = rule.beta * dread + dwritten + dscores.mT @ rule.q + (doverlaps + doverlaps.mT) @ rule.k
    dq, dk = (_unit_backward(chunks.join(grad), x) for grad, x in ((dq, q), (dk, k)))
    return dq, dk, chunks.join(dv), chunks.join(dg)[..., 0], chunks.join(dbeta)[..., 0], running[chunks.ranks]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def unit_length(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` over its norm, and the inverse of that norm."""
    inverse_norm = (_dot(x, x) + _NORM_EPS).rsqrt()
    return x * inverse_norm, inverse_norm


def _unit_backward(dunit: Tensor, x: Tensor) -> Tensor:
    """`dunit` is by value head, and `x` by key head."""
    unit, inverse_norm = unit_length(x.to(dunit.dtype))
    dunit = dunit.unflatten(1, (x.shape[1], -1)).sum(2)
    return (dunit - unit * _dot(dunit, unit)) * inverse_norm
