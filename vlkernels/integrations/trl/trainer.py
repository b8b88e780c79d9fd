"""TRL's trainer keeps its rows, rewards, micro-batches and loss. Only its calls of the model are replaced."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import transformers
import trl
from torch import Tensor, nn
from trl.trainer.grpo_trainer import GRPOTrainer as StockTrainer

from vlkernels.backends.transformers import patching
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.data import chats
from vlkernels.data.chat_parts import Videos, VideosOfOneCall
from vlkernels.distributed.consistency import failing_together
from vlkernels.integrations import vllm
from vlkernels.integrations.trl import messages, refusals, rollouts
from vlkernels.integrations.trl.columns import MediaColumns, Row
from vlkernels.integrations.trl.generation import Generation, Prompt
from vlkernels.integrations.trl.loss import Batch, LoggedLoss, ModelOutputs
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.integrations.trl.stack import HOOKS, TRL
from vlkernels.integrations.trl.update import PROMPT_INDEX, Update
from vlkernels.models import architecture_of
from vlkernels.models.processors import keeps_frames
from vlkernels.training.frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.plan import Scores
from vlkernels.training.scoring import score_rows

_CURE = (
    "make per_device_train_batch_size x gradient_accumulation_steps x cp_size a multiple of num_generations, and keep "
    "steps_per_generation at its default"
)
_THOUGHT_TOKENS = 12  # enough for "<think>" and the newlines after it, even as single bytes


class GRPOTrainer(StockTrainer):
    """TRL's `GRPOTrainer` for videos, with each prompt run once for its group. It takes TRL's arguments, and these.

    Args:
        cp_size: ranks that pool their rows and run each pack together. The batch arguments keep their meaning.
        frames, sample_fps, max_pixels: as for `load_video`, for each video whose part does not say otherwise. With
            `max_pixels`, Qwen3-VL's budget for a whole clip does not apply. It bounds images too, within the
            processor's own limits.
        media_columns: the columns whose videos and images the model sees, in order. By default they are `video`,
            `videos`, `image` and `images`, or else those of type Video or Image, and media in any other are refused.
        freeze_tower: train nothing in the vision tower, which then runs once for each video.
        activation_budget, offload, vision_chunk, backend: as for `patch`.
    """

    def __init__(
        self,
        *arguments: Any,
        cp_size: int = 1,
        frames: int | None = None,
        sample_fps: float | None = None,
        max_pixels: int | None = None,
        media_columns: Sequence[str] | None = None,
        freeze_tower: bool = False,
        activation_budget: int | str | None = None,
        offload: bool | None = None,
        vision_chunk: int | None = None,
        backend: str | None = None,
        **keywords: Any,
    ) -> None:
        TRL.check(*HOOKS)
        given = dict(inspect.signature(StockTrainer).bind(*arguments, **keywords).arguments)
        config = _config_of(given["model"], given.get("args"))
        architecture = architecture_of(config)
        if given.get("args") is None:
            given["args"] = trl.GRPOConfig(f"{config.name_or_path.split('/')[-1]}-GRPO")
        refusals.check_options(args := given["args"], given)
        self._frame_options = messages.FrameOptions(frames, sample_fps, max_pixels)
        self._ranks = ContextRanks(cp_size, args.world_size)
        self._columns = MediaColumns(media_columns)
        args.remove_unused_columns = False  # any column may hold media, or keys for them
        given |= {name: self._columns.undecoded(given.get(name)) for name in ("train_dataset", "eval_dataset")}
        options = {"activation_budget": activation_budget, "offload": offload, "vision_chunk": vision_chunk}
        options["backend"] = backend
        if architecture.has_media and not architecture.is_generic and args.use_vllm and args.vllm_mode == "colocate":
            vllm.enable(vision_chunk)

        # TRL has no hook between loading the policy and the reference and wrapping them, but it adds its own head
        # there. The patch takes the place of that.
        with mock.patch("trl.trainer.grpo_trainer.add_fused_lm_head", lambda lm, **_: self._patch(lm, options)):
            super().__init__(**given)
        self._conversations = messages.Conversations(self._columns, self._frame_options, self.processing_class)
        self._conversations.check_for_media(given["train_dataset"])
        self.compute_loss = LoggedLoss(self, self._ranks.world)  # on the instance, so that it encloses a subclass's
        self._is_tower_frozen = freeze_tower
        self._freeze_tower()
        if args.use_vllm and args.vllm_mode == "colocate":
            self.vllm_generation.llm = rollouts.GroupedEngine(self.vllm_generation.llm)

        self.vlk_outputs: ModelOutputs | None = None  # of the micro-batch whose loss is next
        self._generations: dict[bool, Generation] = {}  # by `model.training`, since one may outlive an evaluation
        self._encoded = EncodedFrames()
        self._rows: list[dict[str, Any]] = []  # of the dataset, while they are sampled and rewarded
        self._chats: list[Any] = []  # their conversations
        self._waiting: list[ModelOutputs] = []  # of the next micro-batches, whose gradients the model has already
        self._steps_left = 0  # micro-batches before the optimizer's step
        warn = warnings.warn if self.accelerator.is_main_process else str
        self._sharing = SharingLog("TRL's GRPOTrainer", _CURE, self.accelerator.print, warn)

    def _patch(self, lm: Any, options: dict[str, Any]) -> None:
        refusals.check_accelerator(self.accelerator)
        if lm is self.ref_model:  # so that it takes the policy's features, if their towers are equal
            lm.requires_grad_(False)
        patching.patch(lm, self._ranks.cp and self._ranks.cp.group, **options)
        if (size := lm._vlkernels.cp_size) != self._ranks.size:
            raise ValueError(f"the model was patched with a cp_group of {size}; leave that out, and pass cp_size")

    def _freeze_tower(self) -> None:
        if self._is_tower_frozen and (tower := parts_of(find_lm(self.model)).tower) is not None:
            tower.requires_grad_(False)

    @property
    def _generation(self) -> Generation:
        return self._generations[self.model.training]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return super().get_eval_dataloader(self._columns.undecoded(eval_dataset))

    # Sampling and rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        """TRL is not shown the images' columns, or it would make float pixels for each row."""
        self._generations.pop(self.model.training, None)  # its frames go before the next ones come
        self._encoded.clear()
        self._rows = inputs
        with failing_together(self._ranks.world):
            self._chats = [self._conversations.of(row) for row in inputs]
        shown = [{name: value for name, value in row.items() if name not in ("image", "images")} for row in inputs]
        with self._encoded.serving(self.model):
            batch = super()._generate_and_score_completions(shown)
        self._rows, self._chats = [], []
        self._freeze_tower()  # PEFT thaws all of an adapter when it comes back from the reference's pass
        return batch | {PROMPT_INDEX: torch.tensor(self._generation.rows)}

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        rows = [row | shown for row, shown in zip(self._rows, inputs, strict=True)]
        # A reward is shown the messages, which do not tell that the chat template has opened a thought.
        endings = self.processing_class.batch_decode([ids[-_THOUGHT_TOKENS:] for ids in self._generation.own_ids()])
        if any(is_open := [text.rstrip().endswith("<think>") for text in endings]):
            rows = [row | {"thought_is_open": one} for row, one in zip(rows, is_open, strict=True)]
        return super()._calculate_rewards(rows, prompts, completions, completion_ids_list)

    def _generate(self, prompts: list[Any]) -> Any:
        if self.rollout_func is None:
            self._read(self._chats)
            return super()._generate(prompts)
        results = prompt_ids, completion_ids, env_masks, *_ = super()._generate(self._chats)
        pairs = zip(self._chats, prompt_ids, strict=True)
        self._read([one if messages.has_media(one) else tuple(map(int, ids)) for one, ids in pairs])
        with failing_together(self._ranks.world):
            for ours, theirs in zip(self._generation.own_ids(), prompt_ids, strict=True):
                if ours != list(theirs):
                    raise ValueError(
                        f"rollout_func gave other prompt_ids ({len(theirs):,}) than its messages make ({len(ours):,}); "
                        f"return those of vlkernels.chat_prompt(processor, messages, keep_size={self._keep_size})"
                    )
            if env_masks is not None:
                self._generation.refuse_later_media(completion_ids, env_masks)
        return results

    @property
    def _keep_size(self) -> bool:
        """Tell whether `max_pixels` replaces the processor's budget for a clip, as it does Qwen3-VL's."""
        return self._frame_options.max_pixels is not None and keeps_frames(self.processing_class)

    def _read(self, conversations: list[Any]) -> None:
        read = partial(self._prompt, videos=VideosOfOneCall())
        self._generations[self.model.training] = Generation(conversations, read, self._ranks, self.model.config)

    def _prompt(self, conversation: Any, videos: Videos) -> Prompt:
        """From messages, plain text, or the ids that a rollout_func gave."""
        if isinstance(conversation, tuple):
            return {"input_ids": torch.tensor([conversation])}
        if not messages.has_media(conversation):
            if not isinstance(conversation, str):
                chats.check_turns(self.processing_class, conversation, self.chat_template_kwargs)
            return {"input_ids": torch.tensor(super()._tokenize_prompts([conversation])[0])}
        if not self._is_vlm:
            raise ValueError(
                "a prompt has a video or an image, which needs a model with a tower and its processor; "
                "if a column's media are for the rewards alone, pass media_columns=[]"
            )
        if self.use_vllm and self.vllm_mode == "server" and self.rollout_func is None:
            raise ValueError("vlkernels cannot serve vllm_mode='server' with videos or images; set it to 'colocate'")
        if self.use_vllm and self.rollout_func is None and not keeps_frames(self.processing_class):
            raise ValueError(
                f"vlkernels can give vLLM the videos and images of a tuned family's processor only, not those of "
                f"{type(self.processing_class).__name__}; set use_vllm=False, or sample in a rollout_func"
            )
        template = self.chat_template_kwargs
        return dict(chats.chat_prompt(self.processing_class, conversation, True, self._keep_size, template, videos))

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self._generation.own_ids(), None, {}

    def _generate_single_turn(self, prompt_ids: Any, *others: Any, **keywords: Any) -> Any:
        if not self.use_vllm:
            with self.accelerator.autocast():
                return self._ranks.own(rollouts.sample_groups(self, self._generation)), None, None
        if self.vllm_mode == "colocate":
            prompt_ids = rollouts.engine_requests(self.processing_class, self._generation)
        return super()._generate_single_turn(prompt_ids, *others, **keywords)

    # Scores

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *_: Any, **inputs: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        ids, mask = input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:]
        if self._rows:  # the old policy or the reference, on the whole generation
            parts = self._ranks.pooled([(self._generation.rows, ids.cpu().clone(), mask.cpu().clone())])
            samples = [sample for part in parts for sample in self._generation.samples(*part)]
            with self.accelerator.autocast():
                scores = score_rows(model, samples, self.temperature)
            return *Scores(self._ranks.own(scores.rows)).laid_out(mask), None
        outputs = self.vlk_outputs
        has_pixels = any(value is not None for name, value in inputs.items() if name.startswith("pixel_values"))
        if outputs is None or model is self.ref_model or has_pixels or not outputs.is_of(input_ids, attention_mask):
            raise ValueError("under vlkernels a loss can have only the policy's log-probs of its own micro-batch")
        return outputs.copies()

    # The update

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Row]], num_batches: int, device: torch.device
    ) -> tuple[list[list[Row]], Tensor | int | None]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._steps_left, self._waiting = len(batches), []
        return batches, items

    def training_step(self, model: nn.Module, inputs: list[Row], num_items_in_batch: Tensor | int | None) -> Tensor:
        """Take one micro-batch. The first of a generation or of an optimizer step trains those that follow it too."""
        started = perf_counter()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimizer swaps its weights in
            self.optimizer.train()
        batch = self._prepare_inputs(inputs)
        if not self._waiting:
            first = self._step % self.args.steps_per_generation
            batches = self._buffered_inputs[first : first + max(self._steps_left, 1)]
            update = Update(self, self._generation, self._ranks, batches)
            self._sharing.note(update.plan, self.num_generations)
            with self._encoded.serving(self.model):
                self._waiting = update.run()
        self._steps_left -= 1
        self._current_train_step_time += perf_counter() - started
        with self._replaying(batch, self._waiting.pop(0)):
            return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: list[Row], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, None, None]:
        batch = self._prepare_inputs(inputs)
        with torch.no_grad(), self._encoded.serving(self.model):
            (outputs,) = Update(self, self._generation, self._ranks, [batch]).run()
        with self._replaying(batch, outputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _replaying(self, batch: Batch, outputs: ModelOutputs) -> AbstractContextManager[object]:
        """Let TRL's own step compute the loss that it logs, from a batch and outputs that are ready.

        That step has no hook between preparing its batch and calling the loss, and would sample again.
        """
        return mock.patch.multiple(self, _prepare_inputs=lambda _: batch, vlk_outputs=outputs)


def _config_of(model: Any, args: Any) -> Any:
    """Read the config first, so that an unsupported model is refused before it is loaded or wrapped by PEFT."""
    if not isinstance(model, str):
        return find_lm(model).config
    options = getattr(args, "model_init_kwargs", None) or {}
    trusted = options.get("trust_remote_code", getattr(args, "trust_remote_code", False))
    return transformers.AutoConfig.from_pretrained(model, revision=options.get("revision"), trust_remote_code=trusted)
