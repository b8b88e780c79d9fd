"""The extension of NeMo-RL's Megatron worker. To its schedule, a pack is one micro-batch."""

# ruff: noqa: E402
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from vlkernels.backends.megatron.advice import reasons_not_to_pack
from vlkernels.backends.megatron.bridge import patch_provider
from vlkernels.backends.megatron.runner import runner_of
from vlkernels.frameworks import environment
from vlkernels.frameworks.hooks import NEMO_RL_WORKER_HOOKS
from vlkernels.frameworks.requirements import NEMO_RL
from vlkernels.frameworks.wrapping import Function, around
from vlkernels.integrations.nemo_rl.rows import GROUPS, MEDIA, MICRO_BATCHES, read_row, scored_tokens
from vlkernels.training.balancing import NO_LIMITS, PackLimits
from vlkernels.training.cutting import cut_packs
from vlkernels.training.dispatching import micro_batches_by_group, rows_by_key
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.store import SampleStore

NEMO_RL.check(*NEMO_RL_WORKER_HOOKS)

import ray
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.models.megatron import train
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker
from nemo_rl.models.policy.workers import megatron_policy_worker as stock

from vlkernels.integrations.nemo_rl import step

if TYPE_CHECKING:
    from megatron.bridge.training.config import ConfigContainer

_logger = logging.getLogger("nemo_rl.vlkernels")  # under NeMo-RL's, whose level NRL_LOG_LEVEL sets
_KEEP_GROUPS = (
    "make policy.train_global_batch_size a multiple of grpo.num_generations_per_prompt, with at least one group for "
    "each data-parallel rank, or raise policy.megatron_cfg.context_parallel_size"
)


class WorkerImpl(stock.MegatronPolicyWorkerImpl):
    """Replaces the functions that the stock methods call, which have no hook. It is its process's only worker."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._max_sequences, self._frames, self._limits = environment.pack_samples(), EncodedFrames(), NO_LIMITS
        around(stock, "setup_model_and_optimizer")(_with_runner)
        stock.get_microbatch_iterator = self._packs
        around(stock, "megatron_forward_backward")(self._forward_backward)
        train.forward_with_post_processing_fn = step.forward_step
        super().__init__(*args, **kwargs)
        speaks = dist.get_rank() == 0
        self._sharing_log = SharingLog.to_logger("NeMo-RL's Megatron policy", _KEEP_GROUPS, _logger, speaks)

    def train(self, *args: object, **kwargs: object) -> dict[str, Any]:
        """Train, and then drop the encoded frames, since the update ends a generation."""
        try:
            return super().train(*args, **kwargs)
        finally:
            self._frames.clear()

    def pack_limits(self) -> PackLimits:
        """Return what bounded the last update's packs, which is equal on all ranks."""
        return self._limits

    def _forward_backward(self, schedule: Callable[..., list[step.Results]], **kwargs: object) -> list[dict[str, Any]]:
        """Run the schedule, and return one result for each of NeMo-RL's micro-batches, in the rows' order."""
        with self._frames.serving(self.model):
            results = {row: result for of_pack in schedule(**kwargs) for row, result in of_pack.items()}
        return [results[row] for row in sorted(results)]

    def _packs(
        self, data: BatchedDataDict, cfg: Mapping[str, Any], mbs: int, **_: object
    ) -> tuple[Iterator[step.Work], int, int, int, int]:
        """Stand in for `get_microbatch_iterator`, with a pack for each micro-batch."""
        if GROUPS not in data:
            raise ValueError("this worker needs its batch from vlkernels.integrations.nemo_rl.Policy; use that class")
        store = SampleStore(runner_of(self.model).architecture)
        scored = scored_tokens(data, store)
        samples = [read_row(data, row, scored, media, store) for row, media in enumerate(data[MEDIA])]
        sizes, capacity = [1] * len(samples), mbs
        for by_tokens in (cfg["sequence_packing"], cfg["dynamic_batching"]):
            if by_tokens["enabled"]:
                sizes = [sample.length for sample in samples]
                capacity = by_tokens["train_mb_tokens" if self.model.training else "logprob_mb_tokens"]
        kept = data.get(MICRO_BATCHES)
        batches = rows_by_key(kept) if kept else micro_batches_by_group(data[GROUPS], sizes, capacity)
        plan = cut_packs(self.model, samples, batches, most_samples=self._max_sequences, sums_rows=not kept)
        if self.model.training:
            self._limits = plan.limits
            self._sharing_log.note(plan)
        width = scored.shape[1]
        return (step.Work(pack, data, scored) for pack in plan.packs), len(plan.packs), 1, width, width


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_policy_worker"))
class Worker(WorkerImpl):
    pass


def _with_runner(setup: Function, policy: object, megatron: "ConfigContainer", *args: object, **kwargs: object) -> Any:
    provider = megatron.model
    if reasons := reasons_not_to_pack(vars(provider), prefix="", joined=True):
        raise ValueError(f"a pack cannot run, because {' and '.join(reasons)}; change that in policy.megatron_cfg")
    provider.variable_seq_lengths |= provider.pipeline_model_parallel_size > 1
    if provider.moe_token_dispatcher_type == "allgather":  # which needs equally long packs on all the experts' ranks
        provider.moe_token_dispatcher_type = "alltoall"
    patch_provider(provider, environment.vision_chunk())
    return setup(policy, megatron, *args, **kwargs)
