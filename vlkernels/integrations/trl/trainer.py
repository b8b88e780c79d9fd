"""TRL's trainer keeps its rows, rewards, tools, micro-batches and loss. Only its calls of the model are replaced.

TRL has no public hooks for prompts, sampling or log-probs, so the private methods that make them are overridden.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import transformers
import trl
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from trl.trainer.grpo_trainer import GRPOTrainer as StockTrainer
from trl.trainer.grpo_trainer import get_chat_template_end_of_turn_token_id

from vlkernels.backends.transformers import patching
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.data.rows import RowOptions, RowReader
from vlkernels.data.video_cache import cache_bytes
from vlkernels.distributed.consistency import failing_together
from vlkernels.frameworks.hooks import TRL_HOOKS
from vlkernels.frameworks.requirements import TRL
from vlkernels.integrations import vllm
from vlkernels.integrations.trl import completions_log, engine, refusals, rollout_func, video_order
from vlkernels.integrations.trl.generation import Generation
from vlkernels.integrations.trl.intake import Intake, LoadedRows, Row
from vlkernels.integrations.trl.lookahead import Lookahead
from vlkernels.integrations.trl.loss import Batch, LoggedLoss, ModelOutputs
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.integrations.trl.rollouts import Ids, Rollouts
from vlkernels.integrations.trl.skipping import without_rows
from vlkernels.integrations.trl.tools import ToolTurns
from vlkernels.integrations.trl.update import ROW_NUMBER, MicroBatchUpdate, logprobs_of
from vlkernels.layout.limits import whole_number
from vlkernels.models import architecture_of
from vlkernels.training.accumulation import accumulation_for, without_engine
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.metrics import StepMetrics
from vlkernels.training.packs import Scores
from vlkernels.training.prompt_loader import Messages, Prompt
from vlkernels.training.waves import supports_waves

_WHOLE_GROUPS = (
    "make per_device_train_batch_size x gradient_accumulation_steps x cp_size a multiple of num_generations, and keep "
    "steps_per_generation at its default"
)
_THOUGHT_TOKENS = 12  # enough for "<think>" and the newlines after it, even as single bytes


class GRPOTrainer(StockTrainer):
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

    _loaded: LoadedRows | None = None  # while a generation is sampled and rewarded
    _turns: ToolTurns | None = None  # while its tools are called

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

        self.vlk_outputs: ModelOutputs | None = None  # of the micro-batch whose loss is being computed
        self._generations: dict[str, Generation] = {}  # by mode, since one of training may outlive an evaluation
        self._step_metrics = {mode: StepMetrics(self.accelerator.device) for mode in ("train", "eval")}
        self._encoded = EncodedFrames()
        self._lookahead: Lookahead | None = None
        self._coming: list[list[Row]] = []  # the optimizer step's batches after the present one
        self._waiting: list[ModelOutputs] = []  # of the next micro-batches, whose gradients the model has already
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

    def _release_prompts(self) -> None:
        for generation in self._generations.values():
            generation.release()

    def _freeze_tower(self) -> None:
        if self._is_tower_frozen and (tower := parts_of(find_lm(self.model)).tower) is not None:
            tower.requires_grad_(False)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _generation(self) -> Generation:
        return self._generations[self._mode]

    # A generation: its rows, its completions and their rewards

    def _generate_and_score_completions(self, inputs: list[Row]) -> Batch:
        metrics = self._step_metrics[self._mode]
        self._release_prompts()
        self._generations.pop(self._mode, None)  # its frames go before more come
        self._encoded.next_generation()
        with metrics.timing("video_wait_seconds"):
            loaded = self._intake.load(inputs, self.model.training)
        if self.model.training and self._lookahead is not None:
            self._intake.start(self._next_generation_rows(self._lookahead))
        shown = [self._intake.shown_to_trl(row, loaded, index) for index, row in enumerate(inputs)]
        with mock.patch.object(self, "_loaded", loaded), self._encoded.serving(self.model):
            batch = super()._generate_and_score_completions(shown)
        self._freeze_tower()  # PEFT thaws all of an adapter when it comes back from the reference's pass

        batch["completion_mask"][loaded.is_skipped] = 0
        counted = batch["completion_mask"] * batch.get("tool_mask", 1)
        batch["num_items_in_batch"] = self.accelerator.gather(counted.sum()).sum()
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        metrics.add("skipped_rows", sum(loaded.is_skipped) / group_size)
        metrics.add("frames", loaded.loader.videos.frames)
        metrics.add("decoded_frames", loaded.loader.videos.decoded_frames)
        return batch | {ROW_NUMBER: torch.tensor(self._generation.own_rows)}

    def _next_generation_rows(self, lookahead: Lookahead) -> list[Row]:
        """Return the batch on which TRL will generate next, or nothing if the run ends before it."""
        period = self.args.steps_per_generation * self.num_iterations
        distance = period - self._step % period  # in batches
        if distance <= len(self._coming):
            return self._coming[distance - 1]
        later = (self.state.max_steps - self.state.global_step - 1) * self.args.gradient_accumulation_steps
        return lookahead.peek(distance - len(self._coming)) if distance - len(self._coming) <= later else []

    def _generate(self, prompts: list[Messages | str]) -> tuple[Any, ...]:
        if (loaded := self._loaded) is None:
            if self.rollout_func is None:
                raise RuntimeError("this trainer samples only a generation's rows; for others, use sample_groups")
            return super()._generate(prompts)
        metrics = self._step_metrics[self._mode]
        if self.environments:
            with metrics.timing("video_wait_seconds"):
                self._intake.observe(loaded, prompts)
        if self.rollout_func is None:
            self._begin_generation(loaded)
        # Plain text gives completions of plain text, but tools and a rollout_func need the turns, with their media.
        chats = [request.chat for request in loaded.requests] if self.tools or self.rollout_func else prompts
        with metrics.timing("sampling_seconds"):
            results = prompt_ids, completion_ids, env_masks, _, _, _, extras, *_ = super()._generate(chats)
        if self.rollout_func is not None and not self.tools:
            self._begin_generation(loaded, prompt_ids)
            with failing_together(self._ranks.world):
                episodes = rollout_func.episodes_of(extras, self._generation.own_prompts(), completion_ids, env_masks)
            if env_masks is None:
                env_masks = [[1] * len(ids) for ids in completion_ids]
            self._generation.add_episodes(episodes, completion_ids, env_masks)
        return results

    def _begin_generation(self, loaded: LoadedRows, given_ids: list[Ids] | None = None) -> None:
        """`given_ids` are the prompts' ids by a rollout_func. They stand for text, and must fit a prompt's media."""
        with failing_together(self._ranks.world):
            if given_ids is None:
                keys, prompts = [request.key for request in loaded.requests], self._intake.prompts_of(loaded)
            else:
                keys, prompts = rollout_func.prompts_of(loaded, given_ids)
        generation = Generation(keys, prompts, self._ranks, loaded.loader.exchange, self.model.config)
        self._generations[self._mode] = generation

    def _tokenize_prompts(self, prompts: list[Messages | str]) -> tuple[list[Ids], None, dict[str, Tensor]]:
        if self._loaded is None or self.rollout_func is not None:
            return super()._tokenize_prompts(prompts)
        return self._generation.own_ids(), None, {}

    def _generate_single_turn(self, prompt_ids: list[Ids], *others: object, **keywords: object) -> tuple[Any, ...]:
        rollouts, turns = Rollouts(self, self._generation, self._ranks), self._turns
        rows = turns.accept() if turns else []
        prompts = [turns.episode(row) for row in rows] if turns else self._generation.own_prompts()
        if self.use_vllm:
            carried = engine.carried_requests(self.processing_class, prompts) if self.vllm_mode == "colocate" else None
            return super()._generate_single_turn(carried or prompt_ids, *others, **keywords)
        if turns is None:
            return rollouts.first_turn(self._may_keep_prompts()), None, None
        room = [self.max_completion_length - turns.completion_length(row) for row in rows]
        return rollouts.later_turn(prompts, room), None, None

    def _may_keep_prompts(self) -> bool:
        """Tell whether an update follows that can take its prompts' forward pass from the rollout."""
        has_update = self.model.training and self.is_in_train and not self.tools and not self.aux_loss_enabled
        return self._keeps_prompts and has_update and supports_waves(without_engine(self.model_wrapped))

    def _tool_call_loop(
        self,
        prompts: list[Messages],
        prompt_ids: list[Ids],
        completion_ids: list[Ids],
        completions: list[Messages],
        *others: object,
    ) -> tuple[Any, ...]:
        assert self._loaded is not None
        if self.rollout_func is not None:
            self._begin_generation(self._loaded, prompt_ids)
        read_turn = partial(self._intake.maker.turn, videos=self._loaded.loader.videos)
        turns = ToolTurns(self._generation.own_prompts(), completions, completion_ids, read_turn)
        for tools in (*self._sync_tool_dicts, *self._async_tool_dicts):
            tools.update({name: turns.wrapped(tool) for name, tool in tools.items()})
        own_lists = [list(prompt) for prompt in prompts]  # TRL appends to them, and two rows may have one
        with mock.patch.object(self, "_turns", turns), Rollouts(self, self._generation, self._ranks).in_step():
            results = super()._tool_call_loop(own_lists, prompt_ids, completion_ids, completions, *others)
        turns.accept()
        episodes = [turns.episode(row) for row in range(len(prompts))]
        self._generation.add_episodes(episodes, completion_ids, env_masks=results[0])
        return results

    def _get_tool_suffix_ids(self, tool_messages: Messages) -> Ids:
        of_text = super()._get_tool_suffix_ids
        return self._turns.propose(tool_messages, of_text) if self._turns else of_text(tool_messages)

    def _calculate_rewards(
        self,
        inputs: list[Row],
        prompts: list[Messages | str],
        completions: list[Messages | str],
        completion_ids_list: list[Ids],
    ) -> Tensor:
        if (loaded := self._loaded) is None:
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        rows = [columns | dict(shown) for columns, shown in zip(loaded.columns, inputs, strict=True)]
        # A reward is shown the messages, which do not tell that the chat template has opened a thought.
        endings = self.processing_class.batch_decode([ids[-_THOUGHT_TOKENS:] for ids in self._generation.own_ids()])
        if any(is_open := [text.rstrip().endswith("<think>") for text in endings]):
            rows = [row | {"thought_is_open": one} for row, one in zip(rows, is_open, strict=True)]
        funcs, is_skipped = self.reward_funcs, loaded.is_skipped
        if any(is_skipped):
            funcs = [without_rows(func, is_skipped) for func in funcs]
        with mock.patch.object(self, "reward_funcs", funcs):
            rewards = super()._calculate_rewards(rows, prompts, completions, completion_ids_list)  # of all ranks
        rewards[self.accelerator.gather(torch.tensor(is_skipped, device=rewards.device).int()).bool()] = torch.nan

        completions_log.log_media(self, loaded, self._ranks.world)
        for messages in (prompts, completions):  # which TRL logs next
            messages[:] = map(completions_log.without_pixels, messages)
        return rewards

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *_: object,
        **inputs: object,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self._loaded is not None:  # the old policy or the reference, on the whole generation
            generation = self._generation
            ids, mask = input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:]
            parts = self._ranks.pooled([(generation.own_rows, ids.cpu().clone(), mask.cpu().clone())])
            samples = [sample for part in parts for sample in generation.samples(*part)]
            scores = logprobs_of(self, model, generation, samples)
            return *Scores(self._ranks.own(scores.rows)).laid_out(
                generation.logprob_mask(generation.own_rows, mask)
            ), None
        outputs = self.vlk_outputs
        has_pixels = any(value is not None for name, value in inputs.items() if name.startswith("pixel_values"))
        if outputs is None or model is self.ref_model or has_pixels or not outputs.is_of(input_ids, attention_mask):
            raise ValueError("under vlkernels a loss can have only the policy's log-probs of its own micro-batch")
        return outputs.copies()

    # The update

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Row]], num_batches: int, device: torch.device
    ) -> tuple[list[list[Row]], Tensor | int | None]:
        if self._lookahead is None or self._lookahead.epoch is not epoch_iterator:
            loader = self.callback_handler.train_dataloader
            self._lookahead = Lookahead(epoch_iterator, loader, self.accelerator.gradient_state)
        batches, items = super().get_batch_samples(self._lookahead, num_batches, device)
        self._coming, self._waiting = list(batches), []
        return batches, items

    def training_step(self, model: nn.Module, inputs: list[Row], num_items_in_batch: Tensor | int | None) -> Tensor:
        """Take one micro-batch. The first of a generation or of an optimizer step trains those that follow it too."""
        started = perf_counter()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimizer swaps its weights in
            self.optimizer.train()
        del self._coming[:1]
        batch = self._prepare_inputs(inputs)
        if not self._waiting:
            first = self._step % self.args.steps_per_generation
            self._waiting = self._update(self._buffered_inputs[first : first + 1 + len(self._coming)])
        if not self._coming:
            self._log_step_metrics()
        self._current_train_step_time += perf_counter() - started
        with self._replaying(batch, self._waiting.pop(0)), accumulation_for(self).training_step():
            return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: list[Row], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, None, None]:
        batch = self._prepare_inputs(inputs)
        with torch.no_grad():
            (outputs,) = self._update([batch])
        self._log_step_metrics()
        with self._replaying(batch, outputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _update(self, batches: list[Batch]) -> list[ModelOutputs]:
        """Run micro-batches as packs, with backward if gradients are enabled."""
        metrics = self._step_metrics[self._mode]
        with metrics.timing("update_seconds"), self._encoded.serving(self.model):
            update = MicroBatchUpdate(self, self._generation, self._ranks, batches)
            if self.model.training:
                self._sharing.note(update.plan, self.num_generations)
            metrics.add("tokens_saved", update.tokens_saved if self._ranks.rank == 0 else 0)
            return update.run()

    def _log_step_metrics(self) -> None:
        for name, value in self._step_metrics[self._mode].collect(self._ranks.world).items():
            self._metrics[self._mode][name].append(value)

    def _replaying(self, batch: Batch, outputs: ModelOutputs) -> AbstractContextManager[object]:
        """Let TRL's own step compute the loss that it logs, from a batch and outputs that are ready.

        That step has no hook between preparing its batch and calling the loss, and would sample again.
        """
        return mock.patch.multiple(self, _prepare_inputs=lambda _: batch, vlk_outputs=outputs)


def _config_of(model: str | nn.Module, args: trl.GRPOConfig | None) -> transformers.PreTrainedConfig:
    """Read the config first, so that an unsupported model is refused before it is loaded or wrapped by PEFT."""
    if not isinstance(model, str):
        return find_lm(model).config
    options = getattr(args, "model_init_kwargs", None) or {}
    trusted = options.get("trust_remote_code", getattr(args, "trust_remote_code", False))
    return transformers.AutoConfig.from_pretrained(model, revision=options.get("revision"), trust_remote_code=trusted)
