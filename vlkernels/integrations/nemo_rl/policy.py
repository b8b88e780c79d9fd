"""The driver's side: whole groups go to each data-parallel rank, with each distinct clip once."""

# ruff: noqa: E402
from collections.abc import Mapping
from itertools import chain
from typing import Any, NoReturn

import torch
from transformers import AutoConfig

from vlkernels.integrations.nemo_rl.options import check_options
from vlkernels.integrations.nemo_rl.rows import GROUPS, MEDIA, MICRO_BATCHES, read_row, scored_tokens
from vlkernels.integrations.nemo_rl.stack import DRIVER_HOOKS, NEMO_RL, WORKER_MODULE
from vlkernels.models import architecture_of, family_of
from vlkernels.packing.architecture import FULL_ATTENTION
from vlkernels.training.handover import Parcels
from vlkernels.training.schedule import assign_groups, assign_micro_batches
from vlkernels.training.store import SampleStore

NEMO_RL.check(*DRIVER_HOOKS)

from nemo_rl.algorithms.loss import ClippedPGLossFn
from nemo_rl.data.multimodal_utils import PackedTensor
from nemo_rl.distributed.batched_data_dict import BatchedDataDict, SlicedDataDict
from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.models.policy import lm_policy

_WORKER = f"{__package__}.worker.Worker"


class Policy(lm_policy.Policy):
    """NeMo-RL's `Policy`, with its arguments, whose Megatron workers run each group as one pack.

    Its log-probs are 0 outside a batch's `token_mask`. A `worker_extension_cls_fqn` must extend `worker.WorkerImpl`.
    """

    _kept_micro_batch_size: int | None = None  # set if the loss of the update at hand is no plain sum over rows

    def __init__(self, cluster: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        check_options(config)
        overrides = config.get("hf_config_overrides") or {}
        model = AutoConfig.from_pretrained(config["model_name"], trust_remote_code=True, **overrides)
        family_of(model)  # the generic path runs only under Transformers
        self._architecture = architecture_of(model)
        if set(self._architecture.layers) != {FULL_ATTENTION}:
            raise ValueError(f"under NeMo-RL a pack runs on Qwen3 and Qwen3-VL, and not on {model.model_type}")
        ACTOR_ENVIRONMENT_REGISTRY[_WORKER] = ACTOR_ENVIRONMENT_REGISTRY[f"{WORKER_MODULE}.MegatronPolicyWorker"]
        worker = kwargs.pop("worker_extension_cls_fqn", None) or _WORKER
        super().__init__(cluster, config, *args, worker_extension_cls_fqn=worker, **kwargs)

    def train(
        self,
        data: Any,
        loss_fn: Any,
        eval_mode: bool = False,
        gbs: int | None = None,
        mbs: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if not isinstance(loss_fn, ClippedPGLossFn):
            raise TypeError(
                f"a pack serves ClippedPGLossFn, which reads each row's log-probs alone, and not "
                f"{type(loss_fn).__name__}; use NeMo-RL's own Policy for it"
            )
        # The term for positive examples is a mean within each micro-batch, and a subclass may add any such term.
        sums_rows = type(loss_fn) is ClippedPGLossFn and not loss_fn.positive_example_nll_weight
        self._kept_micro_batch_size = None if sums_rows else mbs or self.cfg["train_micro_batch_size"]
        return super().train(data, loss_fn, eval_mode, gbs, mbs, *args, **kwargs)

    def get_topk_logits(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("a pack gives log-probs and no logits; use NeMo-RL's own Policy for a teacher")

    def _shard_for_logprob(self, data: Any) -> tuple[list[Any], list[int]]:
        return self._shards(data, data.size)

    def _shard_for_train(self, data: Any, batch_size: int) -> list[Any]:
        size = self._kept_micro_batch_size
        return self._shards(data, batch_size, self._stock_micro_batches(data, batch_size, size) if size else None)[0]

    def _stock_micro_batches(self, data: Any, step_size: int, size: int) -> list[list[list[int]]]:
        """List, for each global batch, the rows of the micro-batches that NeMo-RL would make on all its ranks."""
        outline = BatchedDataDict({name: data[name] for name in ("input_ids", "input_lengths")})
        outline["row"] = torch.arange(data.size)
        steps: list[list[list[int]]] = [[] for _ in range(data.size // step_size)]
        for shard in super()._shard_for_train(outline, step_size):
            for step, batches in enumerate(steps):
                part = shard.get_batch(step, step_size // self.data_parallel_size)
                rows, cuts = part["row"].tolist(), part.micro_batch_indices
                bounds = cuts[0] if cuts else [(start, start + size) for start in range(0, len(rows), size)]
                batches.extend(rows[start:stop] for start, stop in bounds)
        return steps

    def _shards(
        self, data: Any, step_size: int, micro_batches: list[list[list[int]]] | None = None
    ) -> tuple[list[Any], list[int]]:
        """Make the ranks' shards, which may differ in size, and list their rows' places in `data`.

        A rank gets whole groups, or else whole ones of each global batch's `micro_batches`.
        """
        ranks = self.data_parallel_size
        if data.size % step_size or step_size < ranks:
            raise ValueError(
                f"{data.size} rows cannot be cut into global batches of {step_size} that have a row for each of "
                f"{ranks} data-parallel ranks; change policy.train_global_batch_size"
            )
        packed = {name: value for name, value in data.items() if isinstance(value, PackedTensor)}
        store, parcels = SampleStore(self._architecture), Parcels()
        scored = scored_tokens(data, store)
        samples = [read_row(data, row, scored, _media(packed, row), store) for row in range(data.size)]
        lengths = [len(sample.ids) for sample in samples]
        prompts = [min([*sample.scored[:1], len(sample.ids)]) for sample in samples]
        groups = list(map(store.group_key, samples))
        light = SlicedDataDict({name: value for name, value in data.items() if name not in packed})
        light.update({GROUPS: groups, MEDIA: list(map(parcels.media_of, samples))})
        if micro_batches:
            numbers = {row: number for number, rows in enumerate(chain(*micro_batches)) for row in rows}
            light[MICRO_BATCHES] = [numbers[row] for row in range(data.size)]

        def dealt(start: int) -> list[list[int]]:
            if micro_batches:
                return assign_micro_batches(micro_batches[start // step_size], groups, prompts, lengths, ranks)
            step = slice(start, start + step_size)
            return [
                [start + row for row in rows]
                for rows in assign_groups(groups[step], prompts[step], lengths[step], ranks)
            ]

        shards, order = [], []
        for steps in zip(*map(dealt, range(0, data.size, step_size)), strict=True):
            order += (rows := list(chain(*steps)))
            shards.append(shard := light.select_indices(rows))
            # By these the worker finds each global batch, as under sequence packing.
            shard.elem_counts_per_gb = [len(step) for step in steps]
            shard.micro_batch_indices = [[[0, len(step)]] for step in steps]
            shard.micro_batch_lengths = [[sum(lengths[row] for row in step)] for step in steps]
        return shards, order


def _media(packed: Mapping[str, Any], row: int) -> dict[str, Any]:
    media = {}
    for name, value in packed.items():
        if parts := [part for part in value.slice([row]).iter_logical_segments() if part is not None]:
            media[name] = parts[0] if len(parts) == 1 else torch.cat(parts, value.dim_to_pack)
    return media
