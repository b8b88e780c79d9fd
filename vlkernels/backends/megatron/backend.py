"""The `ModelBackend` of one pipeline stage of a Megatron model. Its methods are described in `backends/protocol.py`."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from vlkernels.backends.megatron.advice import has_router_loss, reasons_not_to_pack
from vlkernels.backends.megatron.quantizers import check_quantizers
from vlkernels.backends.megatron.runner import runner_of
from vlkernels.backends.protocol import LogprobOptions, PackOutput
from vlkernels.distributed.communicator import Communicator
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.pack import Pack, padded
from vlkernels.packing.sample import PackedSamples
from vlkernels.runtime.checkpoint_policy import is_given
from vlkernels.runtime.job import Job, Request

_LOW_PRECISION_TOKENS = 128  # the most that an FP8 or FP4 recipe needs a rank's tokens to divide by


class MegatronBackend:
    def __init__(self, model: nn.Module) -> None:
        self.model, self._runner = model, runner_of(model)
        config, parallelism = self._runner.gpt.config, self._runner.parallelism
        self.architecture, self.tower = self._runner.architecture, self._runner.tower()
        self.cp_size, self.ranks = parallelism.cp_size, parallelism.size
        self.stages, self.is_last_stage = config.pipeline_model_parallel_size, self._runner.gpt.post_process
        self.has_balance_loss = has_router_loss(vars(config))
        self.runs_in_step = config.expert_model_parallel_size * (config.expert_tensor_parallel_size or 1) > self.ranks
        # A pack's length is a multiple of this.
        self._multiple = self.ranks * _LOW_PRECISION_TOKENS if config.fp8 or config.fp4 else parallelism.token_multiple

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def plan(self, pack: Callable[[], PackedSamples], options: LogprobOptions) -> Job:
        options = replace(options, aux_loss=False)  # Megatron's routers attach the loss themselves
        return self._plan(lambda: options.request(pack(), self._multiple))

    def read_output(self, output: Tensor) -> PackOutput:
        return PackOutput(output)

    def encode(self, pack: Callable[[], Pack]) -> tuple[Job, dict[Clip, Features]]:
        job = self._plan(lambda: Request(padded(pack(), self._multiple)))
        return job, job.encode_only(self._runner.encode)

    def max_tokens(self) -> int | None:
        tokens = self._runner.max_tokens()
        return tokens and tokens // self._multiple * self._multiple  # so that it still fits when it is padded

    def has_given_budget(self) -> bool:
        return is_given(None)

    def length_limit(self) -> None:
        return None

    def pack_groups(self) -> list[Communicator]:
        groups = self._runner.gpt.pg_collection
        return [Communicator(group) for group in (groups.tp_cp, groups.pp) if group.size() > 1]

    def _plan(self, request: Callable[[], Request]) -> Job:
        def checked_request() -> Request:
            gpt = self._runner.gpt
            if reasons := reasons_not_to_pack(vars(gpt.config), prefix=""):
                raise ValueError(f"a pack cannot run, because {' and '.join(reasons)}; change that, or call the model")
            if gpt.position_embedding_type == "mrope" and self.architecture.position_axes == 1:
                raise ValueError(
                    "a pack needs plain RoPE on a model without a tower; set position_embedding_type='rope'"
                )
            if self.stages > 1 and not gpt.config.variable_seq_lengths:
                raise ValueError("packs differ in length, so a pipeline needs variable_seq_lengths=True; set it")
            if self.runs_in_step and gpt.config.moe_token_dispatcher_type == "allgather":
                raise ValueError(
                    "packs differ in length, so expert parallelism over data-parallel ranks needs "
                    "moe_token_dispatcher_type='alltoall'; set it"
                )
            check_quantizers(self._runner.model)
            return request()

        return self._runner.plan(checked_request)
