"""A rank's packs, and the way from a pack's log-probs to the loss of each of the trainer's micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.sample import PackedSamples, Sample, pack_samples
from vlkernels.training.balancing import NO_LIMITS, PackLimits
from vlkernels.training.gradient_cache import GradientCache
from vlkernels.training.schedule import RankPacks, Schedule


class Scores:
    """The float32 log-probs of some sequences. `rows[i]` is [scored tokens, 1], or [..., 2] with the entropies."""

    def __init__(self, rows: Sequence[Tensor]) -> None:
        self.rows = list(rows)

    @property
    def logprobs(self) -> list[Tensor]:
        return [row[:, 0] for row in self.rows]

    @property
    def entropy(self) -> list[Tensor] | None:
        return [row[:, 1] for row in self.rows] if all(row.shape[1] > 1 for row in self.rows) else None

    def padded(self) -> tuple[Tensor, Tensor | None]:
        """Return the log-probs and the entropies as [rows, most scored tokens], with zeros past each end."""
        return _columns(pad_sequence(self.rows, batch_first=True))

    def laid_out(self, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return them in the shape of `mask`, [rows, any width], which is nonzero once for each scored token."""
        wanted, marks = [len(row) for row in self.rows], mask != 0
        if marks.ndim != 2 or marks.sum(1).tolist() != wanted:
            raise ValueError(
                f"the rows have {wanted} scored tokens, but the mask of shape {tuple(mask.shape)} marks "
                f"{marks.sum(-1).tolist()}; pass the mask that the rows were read with"
            )
        flat = torch.cat(self.rows)
        zeros = flat.new_zeros((*marks.shape, flat.shape[1]))
        return _columns(zeros.index_put((marks.to(flat.device),), flat))


def _columns(scores: Tensor) -> tuple[Tensor, Tensor | None]:
    return scores[..., 0].clone(), scores[..., 1].clone() if scores.shape[-1] > 1 else None


class WaveRunner(Protocol):
    """Runs a pack as its prompts and then waves of completions. `waves.Waves` is one, and describes the methods."""

    def score(self, model: nn.Module, pack: "RowPack", options: LogprobOptions) -> Tensor: ...

    def train(
        self,
        model: nn.Module,
        pack: "RowPack",
        options: LogprobOptions,
        loss_of: Callable[["RowPack", Tensor], Tensor],
        backward: Callable[[Tensor], object],
    ) -> None: ...


@dataclass(eq=False)
class Plan:
    """The packs of one rank, as `cut_packs` returns them."""

    samples: Sequence[Sample]
    micro_batches: Sequence[Sequence[int]]
    groups: Ints  # [samples] equal for those that share their prompt
    cp_size: int
    packs: list["RowPack"] = field(default_factory=list)  # to be run in this order
    ahead: list["RowPack"] = field(default_factory=list)  # those that `score_ahead` also runs, for gradient caching
    cache: GradientCache = field(default_factory=GradientCache)
    waves: WaveRunner | None = None  # if the packs are to run as prompts and waves of completions
    limits: PackLimits = NO_LIMITS  # for the `dispatch` of later steps
    by_rank: list[RankPacks] = field(default_factory=list)  # the tokens of every rank's packs
    unshared_tokens: float = 0  # a rank's mean without sharing, which no trainer's slowest rank can beat

    def compare_ranks(self, schedule: Schedule) -> None:
        """Fill `by_rank` and `unshared_tokens`. Call it on all ranks."""
        sizes = RankPacks([pack.tokens for pack in self.packs], [pack.tokens for pack in self.ahead])
        unshared = sum(self.samples[row].length for pack in self.packs for row in pack.rows)
        everyone = schedule.gather((sizes, unshared))
        self.by_rank = [sizes for sizes, _ in everyone]
        self.unshared_tokens = sum(unshared for _, unshared in everyone) / len(everyone)


class RowPack:
    """`rows` of a plan's samples, which run as one pack, and the `micro_batches` whose losses are computed with it.

    An empty one keeps its rank in step with the others. Run it as any other: its loss is a zero that has a graph.
    """

    def __init__(self, plan: Plan, rows: Sequence[int], micro_batches: Sequence[int], packed: PackedSamples) -> None:
        self.plan, self.rows, self.micro_batches, self.packed = plan, list(rows), list(micro_batches), packed
        self.balance_losses: dict[int, Tensor] = {}  # by micro-batch, from `score` with `aux_loss`
        self._lines = {row: line for line, row in enumerate(rows)}

    @classmethod
    def of(cls, plan: Plan, rows: Sequence[int], batches: Sequence[int], model: Architecture, ranks: int) -> "RowPack":
        return cls(plan, rows, batches, pack_samples([plan.samples[row] for row in rows], model, ranks, noun="row"))

    def subset(self, rows: Sequence[int], micro_batches: Sequence[int]) -> "RowPack":
        """Describe one wave of this pack, for `loss`. Its `packed` is still the whole."""
        return RowPack(self.plan, rows, micro_batches, self.packed)

    @property
    def tokens(self) -> int:
        """How many tokens it runs, without padding."""
        return int((self.packed.pack.uses > 0).sum()) if self.rows else 0

    @property
    def weight(self) -> float:
        """The factor that turns Megatron's mean over packs into the mean over micro-batches."""
        return len(self.plan.packs) / max(len(self.plan.micro_batches), 1)

    def uses(self, tokens: int) -> Ints:
        """Count how often each micro-batch uses each token of the padded pack, as [micro-batches, tokens]."""
        uses = np.zeros((max(len(self.micro_batches), 1), tokens), dtype=np.int64)
        for counts, index in zip(uses, self.micro_batches, strict=False):
            for row in self.plan.micro_batches[index]:
                counts[self.packed.rows[self._lines[row]]] += 1
        return uses

    def by_row(self, output: Tensor) -> dict[int, Tensor]:
        """Split `score`'s result into float32 [scored tokens, 1 or 2], by the plan's rows."""
        return {row: self._row(output, row) for row in self.rows}

    def part(self, output: Tensor, rows: Sequence[int] | None = None) -> Scores:
        """Take from `score`'s result the log-probs of some of the plan's rows, by default all of this pack's."""
        return Scores([self._row(output, row) for row in (self.rows if rows is None else rows)])

    def loss(self, output: Tensor, micro_batch_loss: Callable[[int, Scores], Tensor]) -> Tensor:
        """Sum `micro_batch_loss(index, scores)` over `micro_batches`. Scale the losses of all packs alike."""
        cache, values = self.plan.cache, self.by_row(output)
        total = output[:0].sum().float()  # a zero that has a graph
        if not self.micro_batches:  # an earlier pack has computed the losses of these rows, if there are any
            return total + cache.replay(values) if values and output.requires_grad else total

        batches = {index: self.plan.micro_batches[index] for index in self.micro_batches}
        cached = cache.take([row for rows in batches.values() for row in rows if row not in values])
        values |= cached
        for index, rows in batches.items():
            total = total + micro_batch_loss(index, Scores([values[row] for row in rows]))
        if cached and total.requires_grad:
            cache.record(total, cached)
        return total

    def _row(self, output: Tensor, row: int) -> Tensor:
        return output[self._lines[row], : len(self.plan.samples[row].scored)].float()
