"""ms-swift's GRPO trainer, with packs in place of micro-batches. Rewards, advantages and the loss remain its own.

The trainer encodes and collates by two functions of its module, with no hook, so a generation replaces those.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from megatron.core.rerun_state_machine import RerunDataIterator
from swift.megatron.arguments import MegatronRLHFArguments
from swift.megatron.trainers import grpo_trainer
from swift.megatron.utils import forward_step_helper
from swift.rl_core.data import GRPOBatch, GRPOSample
from swift.rlhf_trainers.utils import encode_sample
from swift.template import Template
from swift.utils import get_logger
from torch import Tensor, nn

from vlkernels.backends.megatron.advice import summary
from vlkernels.backends.megatron.runner import runner_of
from vlkernels.frameworks import environment
from vlkernels.integrations import regroup
from vlkernels.integrations.swift import advice
from vlkernels.integrations.swift.rollouts import CheckedGRPOTrainer
from vlkernels.integrations.swift.samples import loss_terms
from vlkernels.packing.sample import Sample

_logger = get_logger()


class PackedGRPOTrainer(CheckedGRPOTrainer):
    """ms-swift still makes its micro-batches. Each holds only its loss terms, and the pack that it belongs to."""

    def __init__(self, args: MegatronRLHFArguments, template: Template, **kwargs: object) -> None:
        super().__init__(args, template, **kwargs)
        self._micro_batches = args.num_microbatches
        self._per_step = args.num_microbatches * args.micro_batch_size
        self._warned: set[str] = set()
        self._samples: list[Sample] = []
        self._packs: list[regroup.RowPack] = []  # of the step that is being prepared
        self._scores: dict[str, Tensor | None] = {}  # of one of them, on the last pipeline stage
        self._frames, runner = regroup.EncodedFrames(), runner_of(self.unwrapped_models[0])

        # A pack has whole micro-batches of one step, and ends where a group does.
        size, limit = args.micro_batch_size, environment.pack_samples() or self._per_step
        pack_samples = min(math.lcm(self.num_generations, size), self._per_step, max(limit // size, 1) * size)
        _logger.info(summary(self.config, pack_samples, runner.vision_chunk if runner.architecture.geometry else None))
        for message in advice.at_start(args, self.config, pack_samples):
            _logger.warning(f"vlkernels: {message}")

    def _generate_and_score_completions(self, inputs: list[dict[str, object]]) -> object:
        hooks: dict[str, Any] = {"encode_sample": self._encode, "collate_to_grpo_micro_batch": self._collate}
        self._frames.clear()
        serving = self._frames.serving(self.unwrapped_models[0])
        with mock.patch.multiple(self, _samples=[], _packs=[]), mock.patch.multiple(grpo_trainer, **hooks), serving:
            return super()._generate_and_score_completions(inputs)

    def _encode(self, sample: GRPOSample, template: Template) -> dict[str, int]:
        assert self._media is not None
        index = len(self._samples)
        self._samples.append(self._media.read(encode_sample(sample, self._media.template), self._group_of(index)))
        return {"index": index}

    def _collate(self, samples: list[GRPOSample], *_: object, **__: object) -> tuple[dict[str, int], GRPOBatch]:
        first = samples[0].encoded["index"]
        return {"first_sample": first}, loss_terms(samples, self._samples[first : first + len(samples)], self.device)

    def _collate_teacher_opsd_batch(self, *_: object) -> NoReturn:
        raise ValueError(
            "vlkernels cannot pack a teacher's view of a sample; remove the dataset's teacher_prompt column, "
            "or run without the plugin"
        )

    def _maybe_compute_logps(self, batch: dict[str, Any], teacher_inputs: object = None) -> dict[str, Any]:
        """Run the reference and the old policy on a whole pack when its first micro-batch comes."""
        if batch["first_sample"] % self._per_step == 0:
            self._packs = self._cut(batch["first_sample"])
        index, terms = batch["first_sample"] % self._per_step // self.micro_batch_size, batch["grpo_batch"]
        batch["pack"] = pack = next(pack for pack in self._packs if index in pack.micro_batches)
        if index == pack.micro_batches[0]:
            self._scores = dict(self._passes(pack))
        for name, scores in self._scores.items():
            if scores is not None:
                part = pack.part(scores, pack.plan.micro_batches[index])
                setattr(terms, name, part.laid_out(terms.completion_mask)[0])
        return batch

    def _passes(self, pack: regroup.RowPack) -> Iterator[tuple[str, Tensor | None]]:
        model, args = self.unwrapped_models[0], self.args
        if self.beta != 0.0:
            with self.null_ref_context() as (reference,):
                yield "ref_per_token_logps", self._logprobs(reference, pack)
        updates = args.steps_per_generation if model.training else 1
        read_early = bool(self.kl_in_reward and self.beta)
        if regroup.needs_old_pass(model, updates, read_early, noisy=advice.has_lora_dropout(args)):
            yield "old_per_token_logps", self._logprobs(model, pack)

    def _cut(self, first: int) -> list[regroup.RowPack]:
        """Cut the step that starts with this sample, alike on all ranks, since ms-swift's loss gathers its metrics."""
        model, samples = self.unwrapped_models[0], self._samples[first : first + self._per_step]
        batches = np.arange(len(samples)).reshape(-1, self.micro_batch_size).tolist()
        groups = [self._group_of(first + row) for row in range(len(samples))]
        most = environment.pack_samples()
        packs = regroup.cut_packs(model, samples, batches, groups=groups, most_samples=most, same_cuts=True).packs
        for pack in packs:
            for topic, message in advice.for_pack(self.args, self.config, self.template, pack.packed.pack):
                if topic not in self._warned:
                    self._warned.add(topic)
                    _logger.warning(f"vlkernels: {message}")
        return packs

    def _group_of(self, sample: int) -> int:
        return sample // (self.num_generations if self.unwrapped_models[0].training else self.num_generations_eval)

    @torch.no_grad()
    def _logprobs(self, model: nn.Module, pack: regroup.RowPack) -> Tensor | None:
        was_training = model.training
        try:
            return forward_step_helper(model.eval(), regroup.model_inputs(model, pack, self.temperature))
        finally:
            model.train(was_training)

    def _replace_data_iterator(self, data_iterator: Iterator[object]) -> RerunDataIterator:
        micro_batches = super()._replace_data_iterator(data_iterator)
        batches = [next(micro_batches) for _ in range(self._micro_batches)]
        packs = batches[0]["pack"].plan.packs
        self.args.num_microbatches = len(packs)  # the caller passes it to Megatron's schedule next
        return RerunDataIterator(iter([(pack, batches) for pack in packs]))

    def forward_step(self, data_iterator: Iterator[Any], model: nn.Module) -> tuple[Tensor, Any]:
        self.args.num_microbatches = self._micro_batches  # the schedule has its count, and the loss reads this one
        pack, batches = next(data_iterator)
        with self._frames.serving(model):
            output = regroup.score(model, pack, self.temperature, self.compute_entropy)
        return output, partial(self._pack_loss, pack, batches)

    def _pack_loss(self, pack: regroup.RowPack, batches: list[dict[str, Any]], output: Tensor) -> tuple[Tensor, Any]:
        """Sum ms-swift's loss of each micro-batch, weighted so that the mean over packs is the mean over those."""
        metrics = []

        def micro_batch_loss(index: int, scores: regroup.Scores) -> Tensor:
            terms = batches[index]["grpo_batch"]
            logprobs, entropy = scores.laid_out(terms.completion_mask)
            if terms.old_per_token_logps is None:  # the step is on-policy
                terms.old_per_token_logps = logprobs.detach()
            loss, reported = self.loss_func(logprobs, data={"grpo_batch": terms, "per_token_entropy": entropy})
            metrics.append(reported)
            return loss

        return pack.loss(output, micro_batch_loss) * pack.weight, metrics

    def _aggregated_metrics(self, metrics: list[list[dict[str, Tensor]]], total_metrics: dict[str, Any]) -> None:
        super()._aggregated_metrics([reported for pack in metrics for reported in pack], total_metrics)
