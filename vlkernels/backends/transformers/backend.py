"""The `ModelBackend` of a patched Transformers model. Its methods are described in `backends/protocol.py`."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from vlkernels.backends.protocol import LengthLimit, LogprobOptions, PackOutput
from vlkernels.backends.transformers import pack_sizes
from vlkernels.backends.transformers.call_checks import check_setup, patched_lm
from vlkernels.backends.transformers.job import ModelJob, plan_model_job
from vlkernels.backends.transformers.wrappers import check_wrappers, gathers_per_call
from vlkernels.distributed.communicator import Communicator
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.pack import Pack
from vlkernels.packing.sample import PackedSamples
from vlkernels.runtime.checkpoint_policy import is_given
from vlkernels.runtime.job import Job, Request


class TransformersBackend:
    """`caller` is what an error calls the function that was given the model."""

    stages, is_last_stage, has_balance_loss = 1, True, False

    def __init__(self, model: nn.Module, caller: str) -> None:
        self.model, self._caller = model, caller
        self._lm, self._parts, self._settings = patched_lm(model, caller)
        self.cp_size = self.ranks = self._settings.cp_size
        self.tower = self._parts.tower

    @property
    def runs_in_step(self) -> bool:
        return gathers_per_call(self.model)

    @property
    def architecture(self) -> Architecture:
        return self._parts.architecture

    def warn(self, message: str) -> None:
        self._settings.warn_once(message)

    def plan(self, pack: Callable[[], PackedSamples], options: LogprobOptions) -> Job:
        def build() -> ModelJob:
            if options.aux_loss and not self._parts.has_balance_loss():
                raise ValueError("return_aux_loss needs a mixture of experts, and this model is dense; leave it out")
            check_setup(self.model, self._lm, self._parts, self._caller)
            return ModelJob(options.request(pack()), self._parts, self._settings)

        return plan_model_job(build, self.model, self._parts, self._parts.head, self._settings)

    def read_output(self, output: dict[str, Any]) -> PackOutput:
        return PackOutput(output["logprobs"], output.get("router_logits", ()), output.get("aux_loss"))

    def encode(self, pack: Callable[[], Pack]) -> tuple[Job, dict[Clip, Features]]:
        def build() -> _EncodingJob:
            check_wrappers(self._lm, self.tower)
            return _EncodingJob(Request(pack()), self._parts, self._settings)

        job = plan_model_job(build, self.model, self._parts, None, self._settings)
        self.model(vlk_job=job)
        return job, job.features

    def max_tokens(self) -> int | None:
        return pack_sizes.max_tokens(self._lm, self._parts, self._settings)

    def has_given_budget(self) -> bool:
        return is_given(self._settings.activation_budget)

    def length_limit(self) -> LengthLimit | None:
        self._parts.check_on_first_use(self.model)
        return self._parts.length_limit()

    def pack_groups(self) -> list[Communicator]:
        return [self._settings.cp] if self._settings.cp else []


class _EncodingJob(ModelJob):
    def run(self, lm: PreTrainedModel) -> dict[str, Any]:
        self.features = self.forward.encode(lm, self)  # not returned, or the model's wrappers would cast them
        return {}
