"""TRL's trainer keeps its rows, rewards, tools, micro-batches and loss. Only its calls of the model are replaced.

TRL has no public hooks for prompts, sampling or log-probs, so the private methods that make them are overridden, in
`generating.py` and `updating.py`. This file sets the trainer up.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import transformers
import trl
from datasets import Dataset, IterableDataset
from torch import nn
from torch.utils.data import DataLoader, Sampler
from trl.trainer.grpo_trainer import GRPOTrainer as StockTrainer
from trl.trainer.grpo_trainer import get_chat_template_end_of_turn_token_id

from vlkernels.backends.transformers import patching
from vlkernels.backends.transformers.parts import find_lm
from vlkernels.data.rows import RowOptions, RowReader
from vlkernels.data.video_cache import cache_bytes
from vlkernels.distributed.consistency import failing_together
from vlkernels.frameworks.hooks import TRL_HOOKS
from vlkernels.frameworks.requirements import TRL
from vlkernels.integrations import vllm
from vlkernels.integrations.trl import engine, refusals, video_order
from vlkernels.integrations.trl.intake import Intake, Row
from vlkernels.integrations.trl.loss import LoggedLoss
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.integrations.trl.updating import UpdatingTrainer
from vlkernels.layout.limits import whole_number
from vlkernels.models import architecture_of
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.metrics import StepMetrics
from vlkernels.training.prompt_loader import Prompt

_WHOLE_GROUPS = (
    "make per_device_train_batch_size x gradient_accumulation_steps x cp_size a multiple of num_generations, and keep "
    "steps_per_generation at its default"
)


class GRPOTrainer(UpdatingTrainer):
    """TRL's `GRPOTrainer` for videos, with each prompt run once for its group. It takes TRL's arguments, and these.

    Args:
        cp_size: ranks that pool their rows and run each pack together. The batch arguments keep their meaning.
        prompts_per_video: draw the rows that show one video so many at a time, so that it runs once for all of them.
            1 is TRL's own order.
        keep_prompts: let one pass over the prompts serve the rollout and the update, where that is exact and fits.
        frames, sample_fps, max_pixels: as for `load_video`, for each video whose part does not say otherwise. With
            `max_pixels`, Qwen3-VL's budget for a whole clip does not apply. It bounds images too, within the
            processor's own limits.
        media_columns: the columns whose videos and images the model sees, in order. By default they are `video`,
            `videos`, `image` and `images`, or else those of type Video or Image, and media in any other are refused.
        prompt_column, solution_column: the columns of the question and of the right answer, if their names are unusual.
        system_prompt: for the rows that have none.
        media_root: where relative paths start. By default, at the data file.
        skip_bad_media: leave out a row whose file cannot be read, and name and count it. Otherwise it ends the run.
        video_cache: the CPU memory on each rank for decoded videos that may return, in bytes or as in "4GiB".
        freeze_tower: train nothing in the vision tower, which then runs once for each video.
        activation_budget, offload, vision_chunk, backend: as for `patch`.
    """

    def __init__(
        self,
        *arguments: Any,
        cp_size: int = 1,
        prompts_per_video: int = 1,
        keep_prompts: bool = True,
        frames: int | None = None,
        sample_fps: float | None = None,
        max_pixels: int | None = None,
        media_columns: list[str] | None = None,
        prompt_column: str | None = None,
        solution_column: str | None = None,
        system_prompt: str | None = None,
        media_root: str | None = None,
        skip_bad_media: bool = False,
        video_cache: int | str = "4GiB",
        freeze_tower: bool = False,
        activation_budget: int | str | None = None,
        offload: bool | None = None,
        vision_chunk: int | None = None,
        backend: str | None = None,
        **keywords: Any,
    ) -> None:
        TRL.check(*TRL_HOOKS)
        given = dict(inspect.signature(StockTrainer).bind(*arguments, **keywords).arguments)
        config = _config_of(given["model"], given.get("args"))
        architecture = architecture_of(config)
        if given.get("args") is None:
            given["args"] = trl.GRPOConfig(f"{config.name_or_path.split('/')[-1]}-GRPO")
        refusals.check_options(args := given["args"], given)
        cache_size = cache_bytes(video_cache, "video_cache")
        self._ranks = ContextRanks(cp_size, args.world_size)
        self._prompts_per_video = whole_number(prompts_per_video, "prompts_per_video", least=1)
        self._keeps_prompts = keep_prompts
        refusals.check_prompts_per_video(self._prompts_per_video, args, self._ranks.size, given.get("train_dataset"))
        self._reader = RowReader(
            RowOptions(
                prompt_column=prompt_column,
                solution_column=solution_column,
                media_columns=media_columns,
                media_root=media_root,
                system_prompt=system_prompt,
                frames=frames,
                sample_fps=sample_fps,
                max_pixels=max_pixels,
            )
        )
        args.remove_unused_columns = False  # any column may hold media, or keys for them
        given |= {name: self._reader.undecoded(given.get(name)) for name in ("train_dataset", "eval_dataset")}
        is_colocated = args.use_vllm and args.vllm_mode == "colocate"
        if is_colocated and architecture.has_media and not architecture.is_generic:
            vllm.enable(vision_chunk)

        # TRL has no hook between loading the policy and the reference and wrapping them, but it adds its own head
        # there. The patch takes the place of that.
        patch = partial(
            patching.patch,
            activation_budget=activation_budget,
            offload=offload,
            vision_chunk=vision_chunk,
            backend=backend,
        )
        with mock.patch("trl.trainer.grpo_trainer.add_fused_lm_head", lambda lm, **_: self._patch(lm, patch)):
            super().__init__(**given)
        self._reader.processor = self.processing_class
        self._intake = Intake(self, self._reader, self._ranks, cache_size, skip_bad_media)
        with failing_together(self._ranks.world):
            self._intake.check(given["train_dataset"], is_for_training=True)
            self._intake.check(given["eval_dataset"], is_for_training=False)
        if self._prompts_per_video == 1 and (advice := video_order.advice(self._intake.checked_keys)):
            self.accelerator.print(advice)
        self._stop_at_end_of_turn()
        self.compute_loss = LoggedLoss(self, self._ranks.world)  # on the instance, so that it encloses a subclass's
        self._is_tower_frozen = freeze_tower
        self._freeze_tower()
        if is_colocated:
            self.vllm_generation.llm = engine.GroupedEngine(self.vllm_generation.llm)

        self.vlk_outputs = None
        self._generations = {}
        self._step_metrics = {mode: StepMetrics(self.accelerator.device) for mode in ("train", "eval")}
        self._encoded = EncodedFrames()
        self._lookahead = None
        self._coming = []
        self._waiting = []
        warn = warnings.warn if self.accelerator.is_main_process else str
        self._sharing = SharingLog("TRL's GRPOTrainer", _WHOLE_GROUPS, self.accelerator.print, warn)

    @property
    def rollout_prompts(self) -> list[Prompt]:
        """In a `rollout_func`, the `chat_prompt` of each conversation that it was given, with its videos decoded."""
        if self._loaded is None:
            raise RuntimeError("rollout_prompts is there only while the trainer calls a rollout_func")
        return self._intake.prompts_of(self._loaded)

    @property
    def skipped_media(self) -> list[str]:
        """For each file that `skip_bad_media` has left out so far, a message with its name and its fault."""
        return list(self._intake.skipped)

    def train(self, *arguments: Any, **keywords: Any) -> transformers.trainer_utils.TrainOutput:
        try:
            return super().train(*arguments, **keywords)
        finally:
            self._intake.stop()
            self._release_prompts()
            self._lookahead = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as TRL does, with a processor that records the frame settings."""
        with mock.patch.object(self, "processing_class", self._reader.processor_to_save()):
            super().save_model(output_dir, _internal_call)

    def get_eval_dataloader(self, eval_dataset: str | Dataset | IterableDataset | None = None) -> DataLoader[Row]:
        return super().get_eval_dataloader(self._reader.undecoded(eval_dataset))

    def _get_train_sampler(self, dataset: Dataset | None = None) -> Sampler[int]:
        if self._prompts_per_video == 1:
            return super()._get_train_sampler(dataset)
        return video_order.VideoSampler(
            self._intake.video_keys(self.train_dataset if dataset is None else dataset),
            per_video=self._prompts_per_video,
            generation=self.args.generation_batch_size // self.num_generations,
            copies=self.num_generations,
            repeats=self.num_iterations * self.args.steps_per_generation,
            seed=self.args.seed if self.shuffle_dataset else None,
        )

    def _patch(self, lm: transformers.PreTrainedModel, patch: Callable[..., object]) -> None:
        refusals.check_accelerator(self.accelerator)
        if lm is self.ref_model:  # so that it takes the policy's features, if their towers are equal
            lm.requires_grad_(False)
        patch(lm, self._ranks.cp and self._ranks.cp.group)
        if (size := lm._vlkernels.cp_size) != self._ranks.size:
            raise ValueError(f"the model was patched with a cp_group of {size}; leave that out, and pass cp_size")

    def _stop_at_end_of_turn(self) -> None:
        """Do for every row that gets the chat template what TRL does if its `prompt` column holds messages."""
        if self._intake.is_conversational(self.train_dataset):
            token = get_chat_template_end_of_turn_token_id(self.processing_class, chat_template=self.chat_template)
            if token is not None and token not in self.eos_token_ids:
                self.eos_token_ids.append(token)  # in place, since the settings for sampling hold this list


def _config_of(model: str | nn.Module, args: trl.GRPOConfig | None) -> transformers.PreTrainedConfig:
    """Read the config first, so that an unsupported model is refused before it is loaded or wrapped by PEFT."""
    if not isinstance(model, str):
        return find_lm(model).config
    options = getattr(args, "model_init_kwargs", None) or {}
    trusted = options.get("trust_remote_code", getattr(args, "trust_remote_code", False))
    return transformers.AutoConfig.from_pretrained(model, revision=options.get("revision"), trust_remote_code=trusted)
