"""`shared_prompts`: one forward and one backward pass over some prompts, around their sampling and their update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vlkernels.backends.logprobs import Logprobs, columns_of
from vlkernels.backends.protocol import LogprobOptions, PackOutput
from vlkernels.backends.transformers.call_checks import check_setup, patched_lm
from vlkernels.backends.transformers.job import plan_model_job
from vlkernels.backends.transformers.kept import reduction
from vlkernels.backends.transformers.kept.budget import KeptBudget, PassSize, Room
from vlkernels.backends.transformers.kept.prompt_pass import PromptPass
from vlkernels.backends.transformers.kept.snapshot import Snapshot
from vlkernels.backends.transformers.kept.wave import WaveJob
from vlkernels.backends.transformers.wrappers import compute_device, fsdp_groups
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks, failing_together
from vlkernels.generation.schedule import Schedule, idle_pack
from vlkernels.layout.limits import whole_number
from vlkernels.packing.arguments import completion_samples, processor_outputs
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.reading import read_prompts
from vlkernels.packing.sample import Sample
from vlkernels.runtime.dropout import applies_dropout
from vlkernels.runtime.gradient_watch import GradientWatch

_CALLER = "shared_prompts"


class Wave(NamedTuple):
    """Some of the completions, for one call of `completion_logprobs`."""

    completions: list[list[Tensor]]  # for each prompt
    indexes: list[int]  # of each of them among all the completions, counted through the prompts


class SharedPrompts:
    """Prompts whose keys, values and graph are kept between `open` and `close`, or within a `with` block.

    The ranks of a context-parallel group, and those that FSDP2 shards over, make every call together.

    Args:
        prompts: processor outputs, or prompts that have been read.
        room: what the budget is to leave for sampling and for the waves.
    """

    def __init__(self, model: nn.Module, prompts: Sequence[object], room: Room = Room()) -> None:  # noqa: B008
        self._model, self._given, self._room = model, prompts, room
        self._lm, self._parts, self._settings = patched_lm(model, _CALLER)
        self._ddp, self._fsdp_groups = reduction.ddp_of(model), fsdp_groups(model)
        self._groups = [*([self._settings.cp] if self._settings.cp else []), *self._fsdp_groups]
        self.prompts: list[Prompt] = []
        self.passes: list[PromptPass] = []
        self.pass_prompts: list[list[int]] = []  # for each pass, indexes into `prompts`, in the order of its pack
        self.device, self._state = compute_device(self._parts.decoder), "new"
        self._gradients = GradientWatch(self._lm)

    def __enter__(self) -> "SharedPrompts":
        self.open()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self.release()

    @contextmanager
    def closing(self) -> Iterator["SharedPrompts"]:
        """Enclose the use of prompts that are open already, and end it as their own block would."""
        with ExitStack() as stack:
            stack.push(self)
            yield self

    def open(self, if_they_fit_on: Sequence[Communicator] | None = None) -> bool:
        """Run the prompts' forward pass, or return False if they do not fit the budget on every rank of some groups."""
        if self._state != "new":
            raise RuntimeError("these shared prompts have run before; call shared_prompts again for each iteration")
        model, parts, settings = reduction.inside_ddp(self._model), self._parts, self._settings
        parts.check_on_first_use(model)
        with failing_together(self._groups):
            self._check_model(self._model)
            self.prompts = self._read()
            passes = Schedule(self.prompts, parts.architecture, settings.cp_size).passes()
            self.pass_prompts, packs = [indexes for indexes, _ in passes], [packed for _, packed in passes]
            sizes = [PassSize(one.pack.mask.tokens, len(one.rows)) for one in packs]
            self._budget = KeptBudget(model, parts, settings, self._room)
        report = RankReport({"prompts": sizes} if settings.cp else {}, [len(packs), not self._budget.fits(sizes)])
        count, is_too_large = check_ranks(self._groups, report)
        if if_they_fit_on is not None and check_ranks(if_they_fit_on, RankReport(counts=[is_too_large]))[0]:
            return False

        self.pass_prompts += [[]] * (count - len(packs))
        packs += [idle_pack(parts.architecture, settings.cp_size) for _ in range(count - len(packs))]
        policy = partial(self._budget.prompt_policy, sizes)
        builds = (partial(PromptPass, packed, parts, settings, policy) for packed in packs)
        self.passes = [plan_model_job(build, model, parts, None, settings) for build in builds]
        assert all((np.diff(one.last_tokens) >= 0).all() for one in self.passes), "a wave relies on this order"
        self._budget.hold(sizes, min((one.checkpoint_policy.level for one in self.passes), default=0))
        self._state = "open"
        try:
            for one in self.passes:
                one.start(model)
            self._snapshot = Snapshot(model, self._lm, settings)
        except BaseException:
            self.release()
            raise
        if not self._snapshot.learns:
            torch.clear_autocast_cache()  # a training call in the same autocast block needs casts with a gradient
        return True

    def close(self) -> None:
        """Run the prompts' backward pass, where a wave has left them a gradient, and have DDP reduce."""
        self._check_open()
        try:
            if self._snapshot.learns:
                with failing_together(self._groups):
                    self._gradients.check()
                self._gradients.stop()
                self._backward()
        finally:
            self.release()

    def release(self) -> None:
        """Free everything without a backward pass."""
        for one in self.passes:
            one.release()
        self._gradients.stop()
        self._state, self.passes = "closed", []
        reduction.reshard(self._model)

    def waves(
        self,
        completions: Sequence[Sequence[Tensor]],
        skip: Sequence[bool] | Tensor | None = None,
        max_tokens: int | None = None,
    ) -> list[Wave]:
        """Split the completions, in order, into waves that fit beside the kept prompts.

        Under FSDP2 every rank gets equally many, and at least one. Run an empty one as any other, with its backward.

        Args:
            completions: as for `completion_logprobs`.
            skip: for each completion, counted through the prompts, whether to leave it out, as in `advantages == 0`.
            max_tokens: of a wave, in place of what the activation budget allows. A completion is never split.
        """
        with failing_together(self._groups):
            self._check_open()
            lengths = [len(sample.continuation) for sample in self._samples(completions)]
            flags = [False] * len(lengths) if skip is None else torch.as_tensor(skip).flatten().tolist()
            if len(flags) != len(lengths) or not all(isinstance(flag, bool) for flag in flags):
                raise ValueError(f"skip must have one bool for each of the {len(lengths)} completions, got {flags}")
            limit = None if max_tokens is None else whole_number(max_tokens, "max_tokens", least=1)
        wanted = [index for index, is_skipped in enumerate(flags) if not is_skipped]
        flat = [(prompt, ids) for prompt, group in enumerate(completions) for ids in group]
        waves = []
        for run in self.split([lengths[index] for index in wanted], limit, at_least=bool(self._fsdp_groups)):
            waves.append(wave := Wave([[] for _ in self.prompts], [wanted[place] for place in run]))
            for prompt, ids in (flat[index] for index in wave.indexes):
                wave.completions[prompt].append(ids)
        return waves

    def max_wave_tokens(self) -> int:
        """Return the most tokens of a wave that fits on all ranks."""
        return -check_ranks(self._groups, RankReport(counts=[-self._budget.max_wave_tokens()]))[0]

    def split(self, lengths: Sequence[int], max_tokens: int | None = None, at_least: int = 0) -> list[list[int]]:
        """Return runs of indexes whose lengths fit in a wave, and empty ones if ranks that keep step have more."""
        limit, tokens = self.max_wave_tokens() if max_tokens is None else max_tokens, 0
        runs: list[list[int]] = []
        for index, length in enumerate(lengths):
            if not runs or (tokens and length and tokens + length > limit):
                runs.append([])
                tokens = 0
            runs[-1].append(index)
            tokens += length
        return runs + [[] for _ in range(self.most(max(len(runs), at_least)) - len(runs))]

    def most(self, count: int) -> int:
        """Return the largest count of the ranks that keep step."""
        return check_ranks(self._groups, RankReport(counts=[count]))[0]

    def completion_logprobs(self, model: nn.Module, completions: object, options: LogprobOptions) -> Logprobs:
        return columns_of(PackOutput(self.logprobs(model, partial(self._samples, completions), options)))

    def logprobs(self, model: nn.Module, read: Callable[[], Sequence[Sample]], options: LogprobOptions) -> Tensor:
        """Run one wave, and return [samples, most scored tokens, 1 or 2]. If `read` raises, all ranks do."""
        inner = reduction.inside_ddp(model)
        _, parts, settings = patched_lm(model, "completion_logprobs")

        def build() -> WaveJob:
            if options.aux_loss:
                raise ValueError(
                    "return_aux_loss does not support shared_prompts, since the balance loss needs a prompt's and its "
                    "completions' tokens in one pass; pass the prompts themselves"
                )
            if not self.check(model):
                raise _stale("dropout has been turned on or off since they ran")
            return self._wave(read(), options)

        job = plan_model_job(build, inner, parts, parts.head, settings)
        self._ddp = self._ddp or reduction.ddp_of(model)
        logprobs = inner(vlk_job=job)["logprobs"]
        if logprobs.requires_grad:
            logprobs.register_hook(partial(self._before_wave_backward, job.passes))
        elif not torch.is_grad_enabled():
            torch.clear_autocast_cache()
        return logprobs

    def check(self, model: nn.Module) -> bool:
        """Raise if the prompts are stale for this model, and tell whether it applies dropout as it did to them."""
        self._check_open()
        lm, _, settings = patched_lm(model, _CALLER)
        if change := self._snapshot.change(lm, settings):
            raise _stale(change)
        self._check_model(model)
        return applies_dropout(lm) == self._snapshot.has_dropout

    def is_current(self, model: nn.Module) -> bool:
        """Tell whether a wave could run on this model now."""
        lm, _, settings = patched_lm(model, _CALLER)
        is_fresh = self._state == "open" and self._snapshot.change(lm, settings) is None
        return is_fresh and applies_dropout(lm) == self._snapshot.has_dropout

    @property
    def has_dropout(self) -> bool:
        return self._snapshot.has_dropout

    def _read(self) -> list[Prompt]:
        if isinstance(self._given, Sequence) and all(isinstance(prompt, Prompt) for prompt in self._given):
            return [prompt for prompt in self._given if isinstance(prompt, Prompt)]
        outputs = processor_outputs(self._given, "prompts", "prompt")
        return read_prompts(outputs, self._parts.architecture, self._settings.warn_once)

    def _samples(self, completions: object) -> list[Sample]:
        return completion_samples(self.prompts, completions, self._parts.architecture.vocabulary)

    def _wave(self, samples: Sequence[Sample], options: LogprobOptions) -> WaveJob:
        wanted, passes, members = {sample.prompt for sample in samples}, [], list[Prompt]()
        for one, indexes in zip(self.passes, self.pass_prompts, strict=True):
            if any(self.prompts[index] in wanted for index in indexes):
                passes.append(one)
                members += [self.prompts[index] for index in indexes]
        numbers = {prompt: number for number, prompt in enumerate(members)}
        prompts = np.array([numbers[sample.prompt] for sample in samples], dtype=np.int64)
        return WaveJob(samples, prompts, passes, options, self._parts, self._settings, self._budget)

    def _before_wave_backward(self, passes: Sequence[PromptPass], _: Tensor) -> None:
        if self._state != "open":
            raise RuntimeError(
                "these log-probs' prompts have had their backward pass, so their gradient would be incomplete; call "
                "backward inside the shared_prompts block"
            )
        if not torch.autograd._is_checkpoint_valid():
            raise RuntimeError(
                "torch.autograd.grad and backward(inputs=...) would miss the gradient through shared prompts, which "
                "comes when their block ends; call loss.backward(), or pass the prompts themselves"
            )
        self._gradients.before_backward()
        for one in passes:
            one.has_gradient = True

    def _backward(self) -> None:
        for one in self.passes:
            one.free_kept()
        has_skipped = not self.passes
        for one in reversed(self.passes):
            if self.most(one.has_gradient):
                one.backward()
            else:
                has_skipped = True
            one.release()
        if has_skipped:
            reduction.reshard(self._model)
            reduction.fill_missing_gradients(self._model)
        if self._ddp is not None:
            reduction.reduce_gradients(self._ddp)

    def _check_model(self, model: nn.Module) -> None:
        check_setup(model, self._lm, self._parts, _CALLER)
        if reason := reduction.unsupported_wrapper(model, self._lm, self._parts):
            raise ValueError(f"{_CALLER} does not support {reason}; pass the prompts themselves to each call")

    def _check_open(self) -> None:
        if self._state != "open":
            raise RuntimeError(
                f"these shared prompts {'have not run yet' if self._state == 'new' else 'have been freed'}; use them "
                "inside `with vlkernels.shared_prompts(model, prompts) as kept:`"
            )


def _stale(reason: str) -> RuntimeError:
    return RuntimeError(
        f"these shared prompts are stale: {reason}. End their block before you step the optimizer, and for another "
        "model, adapter or precision pass the prompts themselves"
    )
