"""ms-swift's GRPO trainer, with packs in place of micro-batches. Rewards, advantages and the loss remain its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.rerun_state_machine import RerunDataIterator
from swift.megatron.trainers import grpo_trainer
from swift.megatron.utils import forward_step_helper
from swift.rl_core.data import GRPOBatch
from swift.rlhf_trainers.utils import build_rollout_logps, encode_sample
from swift.utils import get_logger
from torch import Tensor

from vlkernels import environment
from vlkernels.host_data import to_device
from vlkernels.integrations.stacks import require_stack
from vlkernels.integrations.swift import advice
from vlkernels.integrations.swift.groups import Group, pack_bounds, scored_span
from vlkernels.integrations.swift.model import Request
from vlkernels.integrations.swift.rollouts import CheckedGRPOTrainer
from vlkernels.integrations.swift.samples import Sample, replaced

_LOW_PRECISION_ROWS = 128  # the most that an FP8 or FP4 recipe needs a product's rows to divide by
_logger = get_logger()


@dataclass(eq=False)
class _Packed:
    """What the micro-batches of one pack have in common."""

    group: Group
    first_sample: int
    old: Tensor | None = None  # [samples, longest, 1] log-probs, on the last pipeline stage
    reference: Tensor | None = None


class PackedGRPOTrainer(CheckedGRPOTrainer):
    """ms-swift still makes its micro-batches. Each holds only its loss terms, and the pack that it belongs to."""

    def __new__(cls, args: Any, template: Any, **kwargs: Any) -> Any:
        if args.use_vllm:
            require_stack("swift")
        template.vlk_window_times = True
        if reasons := advice.reasons_not_to_pack(args, template.config):
            because = " and ".join(reasons)
            _logger.warning(f"vlkernels: ms-swift's own GRPO step will run, with every sample apart, because {because}")
            fallback = CheckedGRPOTrainer if advice.is_qwen3_vl(args) else grpo_trainer.MegatronGRPOTrainer
            return fallback(args, template, **kwargs)
        return super().__new__(cls)

    def __init__(self, args: Any, template: Any, **kwargs: Any) -> None:
        super().__init__(args, template, **kwargs)
        self._micro_batches = args.num_microbatches
        self._per_step = args.num_microbatches * args.micro_batch_size
        self._warned: set[str] = set()
        self._samples: list[Sample] = []
        self._packed: _Packed | None = None

        pack_samples = max(map(len, self._pack_bounds(self._per_step * args.steps_per_generation)))
        _logger.info(advice.summary(args, pack_samples, self.unwrapped_models[0].vision_chunk))
        for message in advice.at_start(args, pack_samples):
            _logger.warning(f"vlkernels: {message}")

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        hooks = {"encode_sample": self._encode, "collate_to_grpo_micro_batch": self._collate}
        with replaced(self, _samples=[], _packed=None), replaced(grpo_trainer, **hooks):
            return super()._generate_and_score_completions(inputs)

    def _encode(self, sample: Any, template: Any) -> dict[str, Any]:
        assert self._media is not None
        self._samples.append(self._media.read(encode_sample(sample, self._media.template)))
        return {"index": len(self._samples) - 1}

    def _collate(self, samples: list[Any], *_: Any, **__: Any) -> tuple[dict[str, Any], Any]:
        """A micro-batch whose tensors cover its completions alone."""
        first = samples[0].encoded["index"]
        spans = [scored_span(sample) for sample in self._samples[first : first + len(samples)]]
        width = max(map(len, spans))
        mask = to_device(np.stack([np.pad(span, (0, width - len(span))) for span in spans]), self.device)
        batch = GRPOBatch(
            completion_mask=mask,
            truncated_mask=to_device(np.array([sample.is_truncated for sample in samples]), self.device),
            seq_lengths=to_device(np.array(list(map(len, spans))), self.device),
            rollout_per_token_logps=build_rollout_logps([s.rollout_logprobs for s in samples], mask, self.device),
        )
        return {"first_sample": first}, batch

    def _collate_teacher_opsd_batch(self, *_: Any) -> Any:
        raise ValueError(
            "vlkernels cannot pack a teacher's view of a sample; remove the dataset's teacher_prompt column, "
            "or run without the plugin"
        )

    def _maybe_compute_logps(self, batch: dict[str, Any], teacher_inputs: Any = None) -> dict[str, Any]:
        """The first micro-batch of a pack runs the reference and the old policy for all of it."""
        bounds = next(b for b in self._pack_bounds(len(self._samples)) if batch["first_sample"] in b)
        if self._packed is None or self._packed.first_sample != bounds.start:
            self._packed = _Packed(self._group(bounds), bounds.start)
            if self.beta != 0.0:
                with self.null_ref_context() as (reference,):
                    self._packed.reference = self._logprobs(reference, self._packed.group)
            self._packed.old = self._logprobs(self.unwrapped_models[0], self._packed.group)
        batch["packed"] = self._packed
        batch["grpo_batch"].ref_per_token_logps = _part_of(self._packed.reference, batch)
        batch["grpo_batch"].old_per_token_logps = _part_of(self._packed.old, batch)
        return batch

    def _pack_bounds(self, samples: int) -> list[range]:
        group = self.num_generations if self.unwrapped_models[0].training else self.num_generations_eval
        return pack_bounds(samples, self._per_step, group, self.micro_batch_size, environment.pack_samples())

    def _group(self, bounds: range) -> Group:
        args, size = self.args, self.micro_batch_size
        ranks = args.tensor_model_parallel_size * args.context_parallel_size
        multiple = ranks if args.sequence_parallel else 1
        if args.fp8_format or args.fp4_format:
            multiple = ranks * _LOW_PRECISION_ROWS
        micro_batches = [self._samples[start : start + size] for start in bounds[::size]]
        group = Group(micro_batches, self.template.config, ranks, multiple)
        for topic, message in advice.for_pack(args, self.config, group):
            if topic not in self._warned:
                self._warned.add(topic)
                _logger.warning(f"vlkernels: {message}")
        return group

    def _logprobs(self, model: Any, group: Group) -> Tensor | None:
        was_training = model.training
        try:
            with torch.no_grad():
                return forward_step_helper(model.eval(), {"vlk_request": Request(group, self.temperature)})
        finally:
            model.train(was_training)

    def _replace_data_iterator(self, data_iterator: Any) -> Any:
        micro_batches = super()._replace_data_iterator(data_iterator)
        packs: dict[_Packed, list[dict[str, Any]]] = {}
        for _ in range(self._micro_batches):
            batch = next(micro_batches)
            packs.setdefault(batch["packed"], []).append(batch)
        self.args.num_microbatches = len(packs)  # the caller passes it to Megatron's schedule next
        weight = len(packs) / self._micro_batches
        return RerunDataIterator(iter([(batches, weight) for batches in packs.values()]))

    def forward_step(self, data_iterator: Iterator[Any], model: Any) -> tuple[Tensor, Any]:
        self.args.num_microbatches = self._micro_batches  # the schedule has its count, and the loss reads this one
        batches, weight = next(data_iterator)
        request = Request(batches[0]["packed"].group, self.temperature, self.compute_entropy, weight)
        return model(vlk_request=request), partial(self._pack_loss, batches, weight)

    def _pack_loss(self, batches: list[dict[str, Any]], weight: float, scores: Tensor) -> tuple[Tensor, Any]:
        """ms-swift's loss of each micro-batch, weighted so that the mean over packs is the mean over those."""
        losses, metrics = [], []
        for batch in batches:
            entropy = _part_of(scores, batch, column=1) if self.compute_entropy else None
            data = {"grpo_batch": batch["grpo_batch"], "per_token_entropy": entropy}
            loss, reported = self.loss_func(_part_of(scores, batch), data=data)
            losses.append(loss)
            metrics.append(reported)
        return torch.stack(losses).sum() * weight, metrics

    def _aggregated_metrics(self, metrics: list[list[dict[str, Tensor]]], total_metrics: dict[str, Any]) -> None:
        super()._aggregated_metrics([reported for pack in metrics for reported in pack], total_metrics)


def _part_of(scores: Tensor | None, batch: dict[str, Any], column: int = 0) -> Tensor | None:
    """A micro-batch's rows of its pack's scores."""
    if scores is None:
        return None
    samples, width = batch["grpo_batch"].completion_mask.shape
    first = batch["first_sample"] - batch["packed"].first_sample
    return scores[first : first + samples, :width, column]
