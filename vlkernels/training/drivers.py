"""The few things that an adapter asks of a model, whichever driver runs it."""

from typing import Any

from torch import nn

from vlkernels.backends.megatron import logprobs as megatron
from vlkernels.backends.megatron.advice import balances
from vlkernels.backends.megatron.micro_batches import row_multiple
from vlkernels.backends.megatron.runner import Runner, runner_of
from vlkernels.distributed.communicator import Communicator
from vlkernels.runtime.checkpoint_policy import is_given
from vlkernels.runtime.job import Job
from vlkernels.runtime.scoring import Scoring

_CALLER = "a trainer's pack"


class MegatronDriver:
    def __init__(self, model: Any) -> None:
        self._model, self._runner = model, runner_of(model)
        self.architecture, self.cp_size = self._runner.architecture, self._runner.parallelism.cp_size
        self.ranks = self._runner.parallelism.size  # that run one pack
        self.tower = self._runner.tower()
        self.stages = self._runner.gpt.config.pipeline_model_parallel_size

    def balances(self) -> bool:
        return balances(vars(self._runner.gpt.config))

    def plan(self, scoring: Scoring) -> Job:
        return megatron.plan_scoring(self._model, scoring)

    def max_tokens(self) -> int | None:
        """By this rank's budget, before the pack is padded."""
        rows, multiple = self._runner.max_tokens(), row_multiple(self._runner.gpt.config, self._runner.parallelism)
        return rows and rows // multiple * multiple

    def has_given_budget(self) -> bool:
        return is_given(None)

    def pack_groups(self) -> list[Communicator]:
        """Through which, asked in turn, news reaches all the ranks that run one pack."""
        groups = self._runner.gpt.pg_collection
        return [Communicator(group) for group in (groups.tp_cp, groups.pp) if group.size() > 1]


class TransformersDriver:
    def __init__(self, model: Any) -> None:
        from vlkernels.backends.transformers import logprobs

        _, parts, settings = self._patched = logprobs.patched_lm(model, _CALLER)
        self._model, self.architecture, self.cp_size = model, parts.architecture, settings.cp_size
        self.ranks, self.tower, self._cp = settings.cp_size, parts.tower, settings.cp
        self._budget = settings.activation_budget

    def plan(self, scoring: Scoring) -> Job:
        from vlkernels.backends.transformers import logprobs

        return logprobs.plan_scoring(self._model, _CALLER, scoring)

    def max_tokens(self) -> int | None:
        from vlkernels.backends.transformers import pack_sizes as budget

        return budget.max_tokens(*self._patched)

    def has_given_budget(self) -> bool:
        return is_given(self._budget)

    def pack_groups(self) -> list[Communicator]:
        return [self._cp] if self._cp else []


def driver_of(model: Any) -> MegatronDriver | TransformersDriver:
    """`model` is as the trainer holds it. Of Megatron's list of chunks, it is one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    is_megatron = isinstance(model, list) or any(isinstance(vars(one).get("vlk_runner"), Runner) for one in modules)
    return MegatronDriver(model) if is_megatron else TransformersDriver(model)
