"""ms-swift's GRPO trainer, with packs in place of micro-batches. Rewards, advantages and the loss remain its own."""

from collections.abc import Iterator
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
from vlkernels.integrations.megatron.advice import summary
from vlkernels.integrations.megatron.mcore_bridge import reasons_to_stay_stock
from vlkernels.integrations.megatron.micro_batches import MicroBatchPack, loss_mask, pack_bounds
from vlkernels.integrations.megatron.runner import runner_of
from vlkernels.integrations.stacks import require_stack
from vlkernels.integrations.swift import advice
from vlkernels.integrations.swift.rollouts import CheckedGRPOTrainer
from vlkernels.integrations.swift.samples import replaced
from vlkernels.packing.sample import Sample
from vlkernels.transfers import to_device

_logger = get_logger()


class PackedGRPOTrainer(CheckedGRPOTrainer):
    """ms-swift still makes its micro-batches. Each holds only its loss terms, and the pack that it belongs to."""

    def __new__(cls, args: Any, template: Any, **kwargs: Any) -> Any:
        if args.use_vllm:
            require_stack("swift")
        template.vlk_window_times = True
        stock = reasons_to_stay_stock(template.config, advice.settings_of(args))
        if reasons := stock or advice.reasons_not_to_pack(args, template.config):
            because = " and ".join(reasons)
            _logger.warning(f"vlkernels: ms-swift's own GRPO step will run, with every sample apart, because {because}")
            return (grpo_trainer.MegatronGRPOTrainer if stock else CheckedGRPOTrainer)(args, template, **kwargs)
        return super().__new__(cls)

    def __init__(self, args: Any, template: Any, **kwargs: Any) -> None:
        super().__init__(args, template, **kwargs)
        self._micro_batches = args.num_microbatches
        self._per_step = args.num_microbatches * args.micro_batch_size
        self._warned: set[str] = set()
        self._samples: list[Sample] = []
        self._packed: MicroBatchPack | None = None
        self._old: Tensor | None = None  # that pack's [samples, longest, 1] log-probs, on the last pipeline stage
        self._reference: Tensor | None = None
        self._runner = runner = runner_of(self.unwrapped_models[0])

        pack_samples = max(map(len, self._pack_bounds(self._per_step * args.steps_per_generation)))
        _logger.info(summary(self.config, pack_samples, runner.vision_chunk if runner.architecture.geometry else None))
        for message in advice.at_start(args, self.config, pack_samples):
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
        mask, lengths = (to_device(x, self.device) for x in loss_mask(self._samples[first : first + len(samples)]))
        batch = GRPOBatch(
            completion_mask=mask,
            truncated_mask=to_device(np.array([sample.is_truncated for sample in samples]), self.device),
            seq_lengths=lengths,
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
        if self._packed is None or batch["first_sample"] not in self._packed.bounds:
            bounds = next(b for b in self._pack_bounds(len(self._samples)) if batch["first_sample"] in b)
            self._packed = self._pack(bounds)
            if self.beta != 0.0:
                with self.null_ref_context() as (reference,):
                    self._reference = self._logprobs(reference, self._packed)
            self._old = self._logprobs(self.unwrapped_models[0], self._packed)
        batch["packed"] = self._packed
        batch["grpo_batch"].ref_per_token_logps = _part_of(self._reference, batch)
        batch["grpo_batch"].old_per_token_logps = _part_of(self._old, batch)
        return batch

    def _pack_bounds(self, samples: int) -> list[range]:
        group = self.num_generations if self.unwrapped_models[0].training else self.num_generations_eval
        return pack_bounds(samples, self._per_step, group, self.micro_batch_size, environment.pack_samples())

    def _pack(self, bounds: range) -> MicroBatchPack:
        packed = MicroBatchPack(self._samples, bounds, self.micro_batch_size, self._runner)
        for topic, message in advice.for_pack(self.args, self.config, packed.pack):
            if topic not in self._warned:
                self._warned.add(topic)
                _logger.warning(f"vlkernels: {message}")
        return packed

    def _logprobs(self, model: Any, packed: MicroBatchPack) -> Tensor | None:
        was_training = model.training
        try:
            with torch.no_grad():
                return forward_step_helper(model.eval(), packed.inputs(self.temperature))
        finally:
            model.train(was_training)

    def _replace_data_iterator(self, data_iterator: Any) -> Any:
        micro_batches = super()._replace_data_iterator(data_iterator)
        packs: dict[MicroBatchPack, list[dict[str, Any]]] = {}
        for _ in range(self._micro_batches):
            batch = next(micro_batches)
            packs.setdefault(batch["packed"], []).append(batch)
        self.args.num_microbatches = len(packs)  # the caller passes it to Megatron's schedule next
        weight = len(packs) / self._micro_batches
        return RerunDataIterator(iter([(batches, weight) for batches in packs.values()]))

    def forward_step(self, data_iterator: Iterator[Any], model: Any) -> tuple[Tensor, Any]:
        self.args.num_microbatches = self._micro_batches  # the schedule has its count, and the loss reads this one
        batches, weight = next(data_iterator)
        inputs = batches[0]["packed"].inputs(self.temperature, self.compute_entropy, weight)
        return model(**inputs), partial(self._pack_loss, batches, weight)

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
    return batch["packed"].part(scores, batch["first_sample"], batch["grpo_batch"].completion_mask, column)
