"""The half of the trainer that makes a generation: its rows, its completions and their rewards."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from trl.trainer.grpo_trainer import GRPOTrainer as StockTrainer

from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.distributed.consistency import failing_together
from vlkernels.integrations.trl import completions_log, engine, rollout_func
from vlkernels.integrations.trl.generation import Generation
from vlkernels.integrations.trl.intake import Intake, LoadedRows, Row
from vlkernels.integrations.trl.lookahead import Lookahead
from vlkernels.integrations.trl.loss import Batch, ModelOutputs
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.integrations.trl.rollouts import Ids, Rollouts
from vlkernels.integrations.trl.skipping import without_rows
from vlkernels.integrations.trl.tools import ToolTurns
from vlkernels.integrations.trl.update import ROW_NUMBER, logprobs_of
from vlkernels.training.accumulation import without_engine
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.metrics import StepMetrics
from vlkernels.training.packs import Scores
from vlkernels.training.prompt_loader import Messages
from vlkernels.training.waves import supports_waves

_THOUGHT_TOKENS = 12  # enough for "<think>" and the newlines after it, even as single bytes


class GeneratingTrainer(StockTrainer):
    """Overrides how TRL reads prompts, samples and takes log-probs. `GRPOTrainer` sets the attributes."""

    vlk_outputs: ModelOutputs | None  # of the micro-batch whose loss is being computed
    _ranks: ContextRanks
    _intake: Intake
    _encoded: EncodedFrames
    _keeps_prompts: bool
    _is_tower_frozen: bool
    _generations: dict[str, Generation]  # by mode, since one of training may outlive an evaluation
    _step_metrics: dict[str, StepMetrics]  # by mode
    _lookahead: Lookahead | None
    _coming: list[list[Row]]  # the optimizer step's batches after the present one
    _loaded: LoadedRows | None = None  # while a generation is sampled and rewarded
    _turns: ToolTurns | None = None  # while its tools are called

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
        architecture = parts_of(find_lm(self.model)).architecture  # the config does not tell which path a model takes
        generation = Generation(keys, prompts, self._ranks, loaded.loader.exchange, architecture)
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
