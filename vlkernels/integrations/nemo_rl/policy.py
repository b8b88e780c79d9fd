"""The driver's side: whole groups go to each data-parallel rank, with each distinct clip once."""

# ruff: noqa: E402
from collections.abc import Mapping
from itertools import chain, groupby, product
from typing import Any, NoReturn

import torch
from transformers import AutoConfig

from vlkernels.frameworks.hooks import NEMO_RL_DRIVER_HOOKS, NEMO_RL_QUANT_WORKER, NEMO_RL_WORKER
from vlkernels.frameworks.requirements import NEMO_RL
from vlkernels.integrations.nemo_rl.options import check_options
from vlkernels.integrations.nemo_rl.rows import GROUPS, MEDIA, MICRO_BATCHES, read_row, scored_tokens
from vlkernels.models import architecture_of, megatron_refusal
from vlkernels.training.balancing import PackLimits
from vlkernels.training.dispatching import RowInfo, dispatch
from vlkernels.training.payloads import MediaPayloads
from vlkernels.training.store import SampleStore

NEMO_RL.check(*NEMO_RL_DRIVER_HOOKS)

from nemo_rl.algorithms.loss import ClippedPGLossFn
from nemo_rl.data.multimodal_utils import PackedTensor
from nemo_rl.distributed.batched_data_dict import BatchedDataDict, SlicedDataDict
from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.models.policy import lm_policy

# Ours, and the stock worker that it extends, in whose environment it runs.
_WORKERS = f"{__package__}.worker.Worker", f"{NEMO_RL_WORKER}.MegatronPolicyWorker"
_QUANT_WORKERS = f"{__package__}.quant_worker.QuantWorker", NEMO_RL_QUANT_WORKER


class Policy(lm_policy.Policy):
    """NeMo-RL's `Policy`, with its arguments, whose Megatron workers run each group as one pack.

    Its log-probs are 0 outside a batch's `token_mask`. A `worker_extension_cls_fqn` must extend `worker.WorkerImpl`.
    """

    _kept_micro_batch_size: int | None = None  # set if the loss of the update at hand is no plain sum over rows

    def __init__(self, cluster: object, config: Mapping[str, Any], *args: object, **kwargs: object) -> None:
        check_options(config)
        overrides = config.get("hf_config_overrides") or {}
        model = AutoConfig.from_pretrained(config["model_name"], trust_remote_code=True, **overrides)
        if refusal := megatron_refusal(model):
            raise ValueError(f"a pack cannot run under NeMo-RL: {refusal}")
        self._architecture = architecture_of(model)
        self._limits = PackLimits(stages=config["megatron_cfg"]["pipeline_model_parallel_size"])
        ours, stock = _WORKERS if config.get("quant_cfg") is None else _QUANT_WORKERS
        ACTOR_ENVIRONMENT_REGISTRY[ours] = ACTOR_ENVIRONMENT_REGISTRY[stock]
        worker = kwargs.pop("worker_extension_cls_fqn", None) or ours
        super().__init__(cluster, config, *args, worker_extension_cls_fqn=worker, **kwargs)

    def train(
        self,
        data: BatchedDataDict,
        loss_fn: object,
        eval_mode: bool = False,
        gbs: int | None = None,
        mbs: int | None = None,
        *args: object,
        **kwargs: object,
    ) -> dict[str, Any]:
        if not isinstance(loss_fn, ClippedPGLossFn):
            raise TypeError(
                f"packs support ClippedPGLossFn, which reads each row's log-probs alone, and not "
                f"{type(loss_fn).__name__}; use NeMo-RL's own Policy for it"
            )
        # The term for positive examples is a mean within each micro-batch, and a subclass may add any such term.
        sums_rows = type(loss_fn) is ClippedPGLossFn and not loss_fn.positive_example_nll_weight
        self._kept_micro_batch_size = None if sums_rows else mbs or self.cfg["train_micro_batch_size"]
        results = super().train(data, loss_fn, eval_mode, gbs, mbs, *args, **kwargs)
        if not eval_mode:
            self._limits = self.run_all_workers_single_data("pack_limits")[0]
        return results

    def get_topk_logits(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("a pack gives log-probs and no logits; use NeMo-RL's own Policy for a teacher")

    def _shard_for_logprob(self, data: BatchedDataDict) -> tuple[list[SlicedDataDict], list[int]]:
        return self._shards(data, data.size)

    def _shard_for_train(self, data: BatchedDataDict, batch_size: int) -> list[SlicedDataDict]:
        size = self._kept_micro_batch_size
        return self._shards(data, batch_size, self._stock_micro_batches(data, batch_size, size) if size else None)[0]

    def _stock_micro_batches(self, data: BatchedDataDict, step_size: int, size: int) -> list[list[int]]:
        """List the rows of the micro-batches that NeMo-RL would make on all its ranks, step after step."""
        outline = BatchedDataDict({name: data[name] for name in ("input_ids", "input_lengths")})
        outline["row"] = torch.arange(data.size)
        shards, batches = super()._shard_for_train(outline, step_size), []
        for step, shard in product(range(data.size // step_size), shards):
            part = shard.get_batch(step, step_size // self.data_parallel_size)
            rows, cuts = part["row"].tolist(), part.micro_batch_indices
            bounds = cuts[0] if cuts else [(start, start + size) for start in range(0, len(rows), size)]
            batches += [rows[start:stop] for start, stop in bounds]
        return batches

    def _shards(
        self, data: BatchedDataDict, step_size: int, micro_batches: list[list[int]] | None = None
    ) -> tuple[list[SlicedDataDict], list[int]]:
        """Make the ranks' shards, which may differ in size, and list their rows' places in `data`.

        A rank gets whole groups, or else whole `micro_batches`.
        """
        ranks = self.data_parallel_size
        if data.size % step_size or step_size < ranks:
            raise ValueError(
                f"{data.size} rows cannot be cut into global batches of {step_size} that have a row for each of "
                f"{ranks} data-parallel ranks; change policy.train_global_batch_size"
            )
        packed = {name: value for name, value in data.items() if isinstance(value, PackedTensor)}
        store, payloads = SampleStore(self._architecture), MediaPayloads()
        scored = scored_tokens(data, store)
        samples = [read_row(data, row, scored, _media(packed, row), store) for row in range(data.size)]
        groups = [store.group_key(sample) for sample in samples]  # the batch carries no ids of groups
        light = SlicedDataDict({name: value for name, value in data.items() if name not in packed})
        light.update({GROUPS: groups, MEDIA: [payloads.media_of(sample) for sample in samples]})
        numbers = {row: number for number, rows in enumerate(micro_batches or ()) for row in rows}
        if numbers:
            light[MICRO_BATCHES] = [numbers[row] for row in range(data.size)]

        def info(row: int) -> RowInfo:
            length = samples[row].length
            prompt_length = min([*samples[row].scored[:1], length])
            return RowInfo(row // step_size, groups[row], prompt_length, length, numbers.get(row))

        listed = list(numbers or range(data.size))  # the rows of a micro-batch keep their order
        assigned = dispatch([info(row) for row in listed], ranks, limits=self._limits)
        by_rank = [[listed[index] for index in mine] for mine in assigned]
        shards = [light.select_indices(rows) for rows in by_rank]
        for shard, rows in zip(shards, by_rank, strict=True):
            # By these the worker finds each global batch, as under sequence packing.
            steps = [list(step) for _, step in groupby(rows, key=lambda row: row // step_size)]
            shard.elem_counts_per_gb = [len(step) for step in steps]
            shard.micro_batch_indices = [[[0, len(step)]] for step in steps]
            shard.micro_batch_lengths = [[sum(samples[row].length for row in step)] for step in steps]
        return shards, list(chain(*by_rank))


def _media(packed: Mapping[str, PackedTensor], row: int) -> dict[str, Any]:
    media = {}
    for name, value in packed.items():
        of_row = value.slice([row])  # not its `as_tensor`, which would copy the pixels for every row
        segments = of_row.iter_logical_segments() if hasattr(of_row, "iter_logical_segments") else of_row.tensors
        if parts := [part for part in segments if part is not None]:
            media[name] = parts[0] if len(parts) == 1 else torch.cat(parts, value.dim_to_pack)
    return media
