"""Running a trainer's pack as its prompts, once, and then its completions in waves.

A micro-batch's loss needs all of its log-probs at once. So a wave holds whole micro-batches, and the rows that stay out
of it go through the gradient cache: those that do not fit, and those that are expected to have no gradient. They run
forward first, for the loss and its metrics, and backward afterwards only if the loss has in fact given them a gradient.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.backends.selection import backend_of
from vlkernels.backends.transformers.call_checks import patched_lm
from vlkernels.backends.transformers.kept.budget import KeptBudget, Room
from vlkernels.backends.transformers.kept.reduction import unsupported_wrapper
from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.generation.shared_prompts import SharedPrompts
from vlkernels.packing.sample import Sample
from vlkernels.packing.wave import scores_only_its_continuation
from vlkernels.runtime.dropout import has_dropout
from vlkernels.runtime.job import is_distributed
from vlkernels.training.cutting import cut_packs
from vlkernels.training.dispatching import Rows
from vlkernels.training.packs import Plan, RowPack
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import FORWARD_SHARE, RankPacks, Schedule

_UNEVEN_WAVES = 1.1  # a wave is filled to within half a completion, so ranks in step wait about a tenth of the time


def supports_waves(model: nn.Module) -> bool:
    """Tell whether waves give this model's exact gradients, for a loss without a MoE's balance loss."""
    lm, parts, _ = patched_lm(model, "a trainer's pack")
    return not has_dropout(lm) and unsupported_wrapper(model, lm, parts) is None


@dataclass
class Waves:
    """How the packs of a plan run in waves. The ranks that keep step make each call together.

    Args:
        autocast: enters the trainer's, for the model's calls.
        idle: the rows that are expected to have no gradient. A wrong guess costs only time.
        max_sequences: of a wave.
        kept: prompts that have run for the rollout already. `train` closes them.
    """

    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    idle: Collection[int] = ()
    max_sequences: int | None = None
    kept: SharedPrompts | None = None
    room: Room = field(default_factory=Room)

    def planned(self, model: nn.Module, plan: Plan) -> Plan:
        """Cut the plan again for waves if that saves work on some rank and fits on all. Call it on all ranks.

        It saves work where a prompt would run in several packs, or some rows would need no backward pass.
        """
        samples, (_, parts, settings) = plan.samples, patched_lm(model, "a trainer's pack")
        room = Room(longest_completion=max((len(sample.continuation) for sample in samples), default=0))
        with torch.enable_grad():  # as `cut_packs` measures it
            max_tokens = KeptBudget(model, parts, settings, room).max_prompt_tokens()
        runs = Counter(prompt for pack in plan.packs for prompt in {samples[row].prompt for row in pack.rows})
        is_of_use = bool(self.idle) or max(runs.values(), default=0) > 1
        fits = all(len(one.prompt.ids) <= max_tokens and scores_only_its_continuation(one) for one in samples)
        report = RankReport(counts=[is_of_use, not (fits and supports_waves(model)), -max_tokens])
        is_of_use_anywhere, is_ruled_out, least = check_ranks(Communicator(None) if is_distributed() else None, report)
        if is_ruled_out or not is_of_use_anywhere:
            return plan

        prompts = [Sample(sample.prompt) for sample in samples]  # they alone decide what fits together
        groups = plan.groups.tolist()
        cut = cut_packs(model, prompts, plan.micro_batches, groups=groups, most_rows=-least, rescore=True, even=False)
        new = Plan(samples, plan.micro_batches, plan.groups, plan.cp_size, waves=replace(self, room=room))
        packs = {
            pack: RowPack.of(new, pack.rows, pack.micro_batches, parts.architecture, plan.cp_size)
            for pack in (*cut.packs, *cut.ahead)
        }
        new.packs, new.ahead = [packs[pack] for pack in cut.packs], [packs[pack] for pack in cut.ahead]
        schedule = _schedule(model)
        new.compare_ranks(schedule)
        return new if not schedule.in_step or self._is_faster(new, plan, schedule) else plan

    def _is_faster(self, in_waves: Plan, plan: Plan, schedule: Schedule) -> bool:
        """Tell whether waves save more than ranks that run in step lose by waiting for each other's."""

        def tokens(pack: RowPack) -> float:
            idle = sum(len(plan.samples[row].continuation) for row in pack.rows if row in self.idle)
            return pack.tokens - (1 - FORWARD_SHARE) * idle

        sizes = RankPacks([tokens(pack) for pack in in_waves.packs], [pack.tokens for pack in in_waves.ahead])
        return _UNEVEN_WAVES * schedule.duration(schedule.gather(sizes)) < schedule.duration(plan.by_rank)

    def whole_plan(self, model: nn.Module, samples: Sequence[Sample], micro_batches: Sequence[Sequence[int]]) -> Plan:
        """Plan one pack of all the samples, whose prompts are `kept`."""
        _, parts, settings = patched_lm(model, "a trainer's pack")
        plan = Plan(samples, micro_batches, Prefixes(samples, parts.architecture, None).groups, settings.cp_size)
        rows = [row for batch in micro_batches for row in batch]
        plan.packs = [RowPack.of(plan, rows, range(len(micro_batches)), parts.architecture, settings.cp_size)]
        plan.waves = self
        plan.compare_ranks(_schedule(model))
        return plan

    def score(self, model: nn.Module, pack: RowPack, options: LogprobOptions) -> Tensor:
        """Return what `logprobs.score` would without gradients."""
        assert not torch.is_grad_enabled(), "with gradients, a pack in waves goes through `train`"
        assert self.kept is None, "this would close them; call `values`"
        samples = pack.plan.samples
        with self._prompts_of(model, samples, pack.rows) as kept:
            values = self.values(model, kept, samples, pack.rows, options)
        return pad_sequence([values[row] for row in pack.rows], batch_first=True) if values else _nothing(kept, options)

    @torch.no_grad()
    def values(
        self, model: nn.Module, kept: SharedPrompts, samples: Sequence[Sample], rows: Rows, options: LogprobOptions
    ) -> dict[int, Tensor]:
        """Return the rows' float32 log-probs without a graph, as [scored tokens, 1 or 2] each."""
        found = {row: _nothing(kept, options).flatten(0, 1) for row in rows if not len(samples[row].scored)}
        for wave in self._split(kept, samples, [row for row in rows if row not in found]):
            output = self._run(model, kept, samples, wave, options)
            found |= {row: output[line, : len(samples[row].scored)].float() for line, row in enumerate(wave)}
        return found

    def train(
        self,
        model: nn.Module,
        pack: RowPack,
        options: LogprobOptions,
        loss_of: Callable[[RowPack, Tensor], Tensor],
        backward: Callable[[Tensor], object],
    ) -> None:
        """Add the pack's gradients to the model's. Under DDP they are reduced at the end, unless that is turned off.

        Args:
            loss_of: takes a part of the pack and its log-probs to their `RowPack.loss`.
            backward: the trainer's, with any scaling.
        """
        samples, cache = pack.plan.samples, pack.plan.cache
        rows = pack.rows if pack.micro_batches else cache.with_gradient(pack.rows)
        with self._prompts_of(model, samples, rows) as kept:
            waves = self._waves_with_losses(kept, pack)
            in_those = {row for wave in waves for row in wave.rows}
            cached = [row for row in rows if row not in in_those]
            unknown = cached if pack.micro_batches else []  # or an earlier pack has computed their losses
            cache.keep(self.values(model, kept, samples, unknown, options))

            has_run = False
            for wave in waves:
                if kept.most(len(wave.rows)):
                    output, has_run = self._run(model, kept, samples, wave.rows, options), True
                else:  # the loss is still wanted, for its metrics
                    output = _nothing(kept, options).requires_grad_()
                backward(loss_of(wave, output))
            # FSDP may hold gradients of earlier packs, which only a backward pass reduces.
            at_least = int(gathers_per_call(model) and not has_run)
            for replayed in self._split(kept, samples, cache.with_gradient(cached), at_least):
                backward(loss_of(pack.subset(replayed, []), self._run(model, kept, samples, replayed, options)))

    def _prompts_of(
        self, model: nn.Module, samples: Sequence[Sample], rows: Rows
    ) -> AbstractContextManager[SharedPrompts]:
        if self.kept is not None:
            return self.kept.closing()
        prompts = dict.fromkeys(samples[row].prompt for row in rows if len(samples[row].scored))
        kept = SharedPrompts(model, list(prompts), self.room)
        with self.autocast():
            kept.open()
        return kept.closing()

    def _waves_with_losses(self, kept: SharedPrompts, pack: RowPack) -> list[RowPack]:
        """Join the pack's micro-batches into waves, each with as many of its rows that have a gradient as fit."""
        samples, limit, own = pack.plan.samples, self._limit(kept), set(pack.rows).difference(self.idle)
        chosen: list[Rows] = []
        sizes: list[int] = []
        for index in pack.micro_batches:
            rows, tokens = Rows(), 0
            for row in pack.plan.micro_batches[index]:
                size = self._size(samples[row], limit)
                if row in own and len(samples[row].scored) and (not rows or tokens + size <= limit):
                    rows, tokens = [*rows, row], tokens + size
            chosen.append(rows)
            sizes.append(tokens)
        return [
            pack.subset([row for place in run for row in chosen[place]], [pack.micro_batches[place] for place in run])
            for run in kept.split(sizes, limit)
        ]

    def _split(self, kept: SharedPrompts, samples: Sequence[Sample], rows: Rows, at_least: int = 0) -> list[Rows]:
        limit = self._limit(kept)
        runs = kept.split([self._size(samples[row], limit) for row in rows], limit, at_least)
        return [[rows[place] for place in run] for run in runs]

    def _limit(self, kept: SharedPrompts) -> int:
        return max(kept.max_wave_tokens(), 1)

    def _size(self, sample: Sample, limit: int) -> int:
        """Count a short sample as so long that no more than `max_sequences` fit."""
        return max(len(sample.continuation), limit // (self.max_sequences + 1) + 1 if self.max_sequences else 0)

    def _run(
        self, model: nn.Module, kept: SharedPrompts, samples: Sequence[Sample], rows: Rows, options: LogprobOptions
    ) -> Tensor:
        with self.autocast():
            return kept.logprobs(model, lambda: [samples[row] for row in rows], options)


def _schedule(model: nn.Module) -> Schedule:
    return Schedule.of(backend_of(model), [Communicator(None)] if is_distributed() else [])


def _nothing(kept: SharedPrompts, options: LogprobOptions) -> Tensor:
    """Return the log-probs of no rows."""
    return torch.zeros((0, 0, 1 + options.entropy), device=kept.device)
