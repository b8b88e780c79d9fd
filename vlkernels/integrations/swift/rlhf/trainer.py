"""ms-swift's GRPO trainer for Transformers models, with packs in place of its calls of the model.

Its rows, rollouts, rewards, micro-batches and loss remain its own. It encodes and collates by two functions of its
module, with no hook, so a generation replaces those.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any, NoReturn
from unittest import mock

import torch
from accelerate.utils import gather_object
from swift.infer_engine.protocol import RequestConfig, RolloutOutput
from swift.rl_core.data import GRPOBatch, GRPOSample
from swift.rlhf_trainers import grpo_trainer
from swift.rlhf_trainers.utils import encode_sample
from swift.template import Template
from swift.utils import get_logger
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.integrations.swift.engine_prompts import check_engine_prompts
from vlkernels.integrations.swift.rlhf.models import patch_model
from vlkernels.integrations.swift.rlhf.update import MicroBatch, ModelInputs, PackedRows, Update, pooled, rows_of
from vlkernels.integrations.swift.samples import Media, loss_terms
from vlkernels.integrations.swift.template import decode_side_by_side
from vlkernels.integrations.swift.videos import keeping_videos
from vlkernels.packing.sample import Sample
from vlkernels.runtime.dropout import has_dropout
from vlkernels.training.accumulation import accumulation_for, without_engine
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.on_policy import needs_old_pass
from vlkernels.training.packs import Scores
from vlkernels.training.update import forward_only

Row = dict[str, object]

_logger = get_logger()
_WHOLE_GROUPS = "make --per_device_train_batch_size x --gradient_accumulation_steps a multiple of --num_generations"


class PackedGRPOTrainer(grpo_trainer.GRPOTrainer):
    """The first micro-batch of a generation or of an optimizer step trains those that follow it too."""

    _media: Media | None = None  # while a generation is sampled and scored
    _buffered_inputs: list[MicroBatch] | None  # the last generation of training

    def __init__(self, model: nn.Module, ref_model: nn.Module | None = None, **arguments: Any) -> None:
        template = arguments["template"]
        for one in filter(None, (model, ref_model)):
            patch_model(one, template)
        for one in (template, *(arguments.get("reward_template") or ())):
            one.padding_free = False  # a pack has no padding either way
        super().__init__(model, ref_model, **arguments)
        self._accumulation, self._frames = accumulation_for(self), EncodedFrames()
        self._coming = 0  # micro-batches that the optimizer step has after the present one
        self._sharing = SharingLog.to_logger("`swift rlhf`", _WHOLE_GROUPS, _logger, self.accelerator.is_main_process)
        if has_dropout(model):
            _logger.warning(
                "vlkernels: the model has dropout, and a shared prompt gets one dropout mask for all its completions; "
                "pass --lora_dropout 0 for exactly the stock gradient"
            )

    def train(self, *arguments: Any, **keywords: Any) -> TrainOutput:
        """Train without the template's hook on the model, which embeds the media of a batch that a pack replaces."""
        with mock.patch.object(self.template, "pre_forward_hook", _leave_inputs):
            return super().train(*arguments, **keywords)

    def _fix_gradient_checkpointing(self) -> None:
        """ms-swift would make every checkpoint in the process reentrant, whatever its caller asks for."""

    # A generation

    def _generate_and_score_completions(self, inputs: list[Row]) -> list[MicroBatch]:
        if self.model.training:
            self._buffered_inputs = None  # frees the last generation's videos before the next ones are decoded
        self._frames.next_generation()
        media = Media(self.template, self.model_info.torch_dtype, parts_of(find_lm(self.model)).architecture)
        with mock.patch.object(self, "_media", media), keeping_videos():
            decode_side_by_side(media.template, inputs)
            return super()._generate_and_score_completions(inputs)

    def resample_encode_failed_inputs(self, *arguments: object, **keywords: object) -> list[Row]:
        """Try the rows on a template that processes each video once."""
        template = copy(self._media.template if self._media else self.template)
        template.max_length = self.template.max_length
        with mock.patch.object(self, "template", template):
            return super().resample_encode_failed_inputs(*arguments, **keywords)

    def _rollout(
        self, samples: list[GRPOSample], request_config: RequestConfig, is_global_inputs: bool = False
    ) -> list[RolloutOutput]:
        requests, outputs = self.samples2requests(samples), super()._rollout(samples, request_config, is_global_inputs)
        is_checked = self.use_fast_infer and not (self.async_generate or self.dynamic_num_samples)
        if is_checked and self._media is not None and self._media.has_frames:
            check_engine_prompts(self._media, requests, outputs, self.vllm_mode)
        return outputs

    def _prepare_batch_inputs(self, samples: list[GRPOSample]) -> list[MicroBatch]:
        if self.dynamic_num_samples:
            raise ValueError(
                "vlkernels does not support a server's scheduler that splits a trajectory into several samples; "
                "return one for each request, or run without the plugin"
            )
        hooks: dict[str, Any] = {"encode_sample": self._encode, "collate_to_grpo_micro_batch": self._collate}
        with mock.patch.multiple(grpo_trainer, **hooks):
            batches: list[MicroBatch] = super()._prepare_batch_inputs(samples)
        ranks = gather_object([[batch["grpo_batch"].rollout_per_token_logps is not None for batch in batches]])
        for batch, *has_them in zip(batches, *ranks, strict=True):
            rows_of(batch).has_rollout_logprobs = all(has_them)

        if self.beta and self.ref_model is not None:
            self._add_logprobs("ref_per_token_logps", self.ref_model, batches)
        elif self.beta:
            with self.null_ref_context():
                self._add_logprobs("ref_per_token_logps", self.model, batches)
        is_one_update = not self.model.training or (self.num_iterations == 1 and len(batches) <= 1 + self._coming)
        if needs_old_pass(self.model, 1 if is_one_update else 2, read_early=bool(self.kl_in_reward and self.beta)):
            self._add_logprobs("old_per_token_logps", self.model, batches)
        return batches

    def _encode(self, sample: GRPOSample, _: Template) -> dict[str, Sample]:
        assert self._media is not None
        return {"vlk_sample": self._media.read(encode_sample(sample, self._media.template), sample.prompt_id)}

    def _collate(self, samples: list[GRPOSample], *_: object, **__: object) -> tuple[ModelInputs, GRPOBatch]:
        ours = [sample.encoded["vlk_sample"] for sample in samples]
        inputs = ModelInputs(input_ids=torch.empty(len(ours), 0), vlk_rows=PackedRows(ours))
        return inputs, loss_terms(samples, ours, self.accelerator.device)

    def _collate_teacher_opsd_batch(self, *_: object) -> NoReturn:
        raise ValueError(
            "vlkernels cannot pack a teacher's view of a sample; remove the dataset's teacher_prompt and "
            "teacher_images columns, or run without the plugin"
        )

    def _add_logprobs(self, name: str, model: nn.Module, batches: list[MicroBatch]) -> None:
        """Run a model on the whole generation, and put its log-probs among each micro-batch's loss terms."""
        samples, micro_batches = pooled(batches)
        with self._frames.serving(self.model, without_engine(model)):
            scores = forward_only(model, samples, LogprobOptions(self.temperature), self.accelerator.autocast)
        for batch, rows in zip(batches, micro_batches, strict=True):
            terms = batch["grpo_batch"]
            setattr(terms, name, Scores([scores.rows[row] for row in rows]).laid_out(terms.completion_mask)[0])

    # The update

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Row]], num_batches: int, device: torch.device
    ) -> tuple[list[list[Row]], Tensor | int | None]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._coming = len(batches)
        return batches, items

    def training_step(
        self, model: nn.Module, inputs: list[Row], num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        self._coming -= 1
        with self._accumulation.training_step():
            return super().training_step(model, inputs, num_items_in_batch)

    def _prepare_inputs(self, inputs: list[Row]) -> MicroBatch | list[MicroBatch]:
        """Return the next micro-batch, with its log-probs computed and their gradient already in the model."""
        prepared = super()._prepare_inputs(inputs)
        if not self.model.training:
            with torch.no_grad():
                self._update(prepared)
        elif rows_of(prepared).outputs is None:
            assert self._buffered_inputs is not None
            first = self._step % self.args.steps_per_generation
            self._update(self._buffered_inputs[first : first + 1 + self._coming])
        return prepared

    def _update(self, batches: list[MicroBatch]) -> None:
        with self._frames.serving(self.model):
            update = Update(self, self._accumulation, batches)
            if self.model.training:
                self._sharing.note(update.plan, self.num_generations)
            update.run()

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, model_inputs: ModelInputs, grpo_batch: GRPOBatch, **_: object
    ) -> tuple[Tensor | None, Tensor | None]:
        """Give a loss the outputs that are ready, once. A generation's own passes come later, for all its rows."""
        rows = model_inputs["vlk_rows"]
        outputs, rows.outputs = rows.outputs, None
        return outputs or (None, None)


def _leave_inputs(*_: object) -> None:
    """Stand in for a hook that would change a call's arguments."""
