"""A rank's packs, and the way from a pack's scores to the loss of each of the trainer's micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.pack import Pack
from vlkernels.packing.sample import PackedSamples, Sample, pack_samples
from vlkernels.runtime.inputs import Warn


class Scores:
    """Those of some rows, in float32. `rows[i]` is [row i's scored tokens, 1], or [..., 2] with the entropies."""

    def __init__(self, rows: Sequence[Tensor]) -> None:
        self.rows = list(rows)

    @property
    def logprobs(self) -> list[Tensor]:
        return [row[:, 0] for row in self.rows]

    @property
    def entropy(self) -> list[Tensor] | None:
        return [row[:, 1] for row in self.rows] if all(row.shape[1] > 1 for row in self.rows) else None

    def padded(self) -> tuple[Tensor, Tensor | None]:
        """The log-probs and the entropies as [rows, most scored], with zeros past each end."""
        return _columns(pad_sequence(self.rows, batch_first=True))

    def laid_out(self, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """The same in the shape of `mask`, [rows, any width], which is nonzero once for each scored token of a row."""
        wanted, marks = [len(row) for row in self.rows], mask != 0
        if marks.ndim != 2 or marks.sum(1).tolist() != wanted:
            raise ValueError(
                f"the rows have {wanted} scored tokens, but the mask of shape {tuple(mask.shape)} marks "
                f"{marks.sum(-1).tolist()}; pass the mask that the rows were read with"
            )
        flat = torch.cat(self.rows)
        return _columns(flat.new_zeros((*marks.shape, flat.shape[1])).index_put((marks.to(flat.device),), flat))


def _columns(scores: Tensor) -> tuple[Tensor, Tensor | None]:
    return scores[..., 0].clone(), scores[..., 1].clone() if scores.shape[-1] > 1 else None


@dataclass(eq=False)
class Plan:
    """What `cut_packs` returns."""

    samples: Sequence[Sample]
    micro_batches: Sequence[Sequence[int]]
    groups: Ints  # [samples] equal for those that share their prompt
    cp_size: int
    packs: list["RowPack"] = field(default_factory=list)  # to be run in this order
    ahead: list["RowPack"] = field(default_factory=list)  # for `score_ahead`; only with `rescore`
    known: dict[int, Tensor] = field(default_factory=dict)  # by row, what `score_ahead` found
    owed: dict[int, Tensor] = field(default_factory=dict)  # by row, the loss's gradient for those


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

    @property
    def weight(self) -> float:
        """Turns a mean over packs, as Megatron's schedules take, into the mean over micro-batches."""
        return len(self.plan.packs) / max(len(self.plan.micro_batches), 1)

    def packer(self, architecture: Architecture, ranks: int, warn: Warn) -> tuple[Pack, Ints, Ints]:
        return self.packed.pack, self.packed.predictors, self.packed.targets

    def uses(self, tokens: int) -> Ints:
        """[micro-batches, tokens] how many of each one's tokens a row of the padded pack stands for."""
        uses = np.zeros((max(len(self.micro_batches), 1), tokens), dtype=np.int64)
        for counts, index in zip(uses, self.micro_batches, strict=False):
            for row in self.plan.micro_batches[index]:
                counts[self.packed.rows[self._lines[row]]] += 1
        return uses

    def part(self, output: Tensor, rows: Sequence[int] | None = None) -> Scores:
        """From `score`'s result, the scores of some of the pack's rows, by default all. Rows are the plan's."""
        return Scores([self._row(output, row) for row in (self.rows if rows is None else rows)])

    def loss(self, output: Tensor, micro_batch_loss: Callable[[int, Scores], Tensor]) -> Tensor:
        """The sum of `micro_batch_loss(index, scores)` over `micro_batches`. Scale the losses of all packs alike."""
        plan, total = self.plan, output[:0].sum().float()
        later: dict[int, Tensor] = {}  # the scores of rows that a later pack runs
        for index in self.micro_batches:
            for row in plan.micro_batches[index]:
                if row not in self._lines:
                    if row not in plan.known:
                        raise RuntimeError("a plan that is cut with rescore needs score_ahead before its first loss")
                    later[row] = plan.known.pop(row).requires_grad_(torch.is_grad_enabled())
            rows = [later[row] if row in later else self._row(output, row) for row in plan.micro_batches[index]]
            total = total + micro_batch_loss(index, Scores(rows))
        if later and total.requires_grad:
            owed = torch.autograd.grad(total, list(later.values()), retain_graph=True, materialize_grads=True)
            plan.owed.update(zip(later, owed, strict=True))
        elif self.rows and not self.micro_batches and output.requires_grad:
            if not all(row in plan.owed for row in self.rows):
                raise RuntimeError("this pack's losses belong to an earlier one; run a plan's packs once, in order")
            linear = sum((self._row(output, row) * plan.owed.pop(row)).sum() for row in self.rows)
            total = total + (linear - linear.detach())  # type: ignore[union-attr]
        return total

    def _row(self, output: Tensor, row: int) -> Tensor:
        return output[self._lines[row], : len(self.plan.samples[row].scored)].float()
