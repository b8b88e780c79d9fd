"""Our GRPO trainer against TRL's own, on one rank."""

from unittest.mock import patch

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from PIL import Image

import vlkernels as vlk
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.budgets import packs_of
from tests.integrations.trl.runs import (
    LOSS_TYPES,
    Run,
    compared,
    count_work,
    errors_between,
    ours,
    stock_replaying,
)
from vlkernels.integrations.trl import GRPOTrainer, rollouts

OFF_POLICY = {"num_iterations": 2, "max_steps": 2}
CASES = {
    "micro-batch 1": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "beta": 0.1},
    "LoRA and its reference": OFF_POLICY | {"with_lora": True, "beta": 0.1, "options": {"freeze_tower": True}},
    "a generation over two steps": {"steps_per_generation": 8, "max_steps": 2, "loss_type": "bnpo"},
    "steps that straddle generations": {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "max_steps": 2},
    "entropy": {"top_entropy_quantile": 0.4, "entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9},
    "truncated rows": {"mask_truncated_completions": True, "max_completion_length": 3, "loss_type": "grpo"},
    "whole sequences": OFF_POLICY | {"importance_sampling_level": "sequence", "pad_to_multiple_of": 8},
    "evaluation within a generation": OFF_POLICY | {"eval_strategy": "steps", "per_device_eval_batch_size": 8},
    "a MoE's balance loss": {"model": "moe", "router_aux_loss_coef": 0.5},
    "Qwen3.5": {"model": "recurrent", "beta": 0.1, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_two_iterations_with_each_loss(files, loss_type, record_property):
    errors, run = compared(files, loss_type=loss_type, beta=0.1, activation_checkpointing=False, **OFF_POLICY)
    assert_small(errors, record_property)
    assert len({len(ids) for ids in run.completions[0]}) > 2
    assert run.logs[1]["kl"] > 1e-4


@pytest.mark.parametrize("case", CASES)
def test_trls_options(files, case, record_property):
    assert_small(compared(files, **CASES[case])[0], record_property)


@pytest.mark.parametrize("waves", [False, True])
def test_micro_batches_that_span_several_packs(files, waves, record_property):
    with packs_of(160, waves):
        errors, run = compared(files, loss_type="bnpo", per_device_train_batch_size=4, entropy_coef=0.1)
    assert_small(errors, record_property)
    assert run.trainer._sharing.saved > 0.6 * run.trainer._sharing.tokens


def test_text_against_trl_as_it_is(files, record_property):
    rows = [{"prompt": f"Is the number {number} a prime, or is it not?"} for number in range(2)]
    assert_small(compared(files, model="text", rows=rows, beta=0.1)[0], record_property)


def test_an_image_column_against_trl_as_it_is(files, record_property):
    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8)
    rows = [{"prompt": [{"role": "user", "content": "What?"}], "image": Image.fromarray(one)} for one in pixels]
    (run := ours(files, rows=rows)).trainer.train()
    stock = Run().build(trl.GRPOTrainer, files["dense"], rows, {})
    stock.trainer._generate_single_turn = lambda *_: (run.completions[0], None, None)
    stock.trainer.train()
    assert_small(errors_between(run, stock), record_property)
    assert run.columns["image"][0].size == (96, 64)


def test_a_rollout_function_with_several_turns(files, record_property):
    completions = [[(7 * row + place) % 256 for place in range(3 + row)] for row in range(8)]
    extras = {"env_mask": [[int(place % 3 != 1) for place in range(len(ids))] for ids in completions]}

    def rollout(chats, trainer):
        ids = [vlk.chat_prompt(trainer.processing_class, chat)["input_ids"][0].tolist() for chat in chats]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "turns": [2] * 8} | extras

    (run := ours(files, options={"rollout_func": rollout})).trainer.train()
    (stock := stock_replaying(run, files, extras=extras)).trainer.train()
    assert_small(errors_between(run, stock), record_property)
    assert run.columns["turns"] == [2] * 8


@pytest.mark.parametrize(
    "case",
    [
        {"generation_kwargs": {"do_sample": False}, "repetition_penalty": 3.0},
        {"min_p": 1.0, "generation_kwargs": {"max_new_tokens": 4}},
    ],
    ids=str,
)
def test_sampling_options_give_the_stock_trainers_tokens_in_one_call(files, case):
    """Each case leaves one token to choose."""
    rows = [{"prompt": f"Is the number {number} a prime, or is it not?"} for number in range(2)]
    run, stock = (ours(files, "text", rows, kind=kind, **case) for kind in (GRPOTrainer, trl.GRPOTrainer))
    with patch.object(rollouts, "sample_groups", wraps=rollouts.sample_groups) as sampler:
        run.trainer.train()
    stock.trainer.train()
    assert run.completions == stock.completions and max(map(len, run.completions[0])) > 2
    assert sampler.call_count == 1 and len(sampler.call_args.args[1].prompts) == 2


def test_a_patched_instance_and_a_subclass_that_scales_the_loss(files):
    class Doubled(GRPOTrainer):
        def compute_loss(self, *arguments, **keywords):
            return 2 * super().compute_loss(*arguments, **keywords)

    model = vlk.patch(transformers.AutoModelForImageTextToText.from_pretrained(files["dense"]))
    (plain := ours(files)).trainer.train()
    (doubled := ours(files, kind=Doubled, options={"instance": model})).trainer.train()
    torch.testing.assert_close({name: 2 * one for name, one in plain.gradients[0].items()}, doubled.gradients[0])


def test_adapters_in_a_frozen_tower_stay_frozen(files):
    options = {"freeze_tower": True, "peft_config": peft.LoraConfig(target_modules="all-linear")}
    (run := ours(files, options=options, beta=0.1)).trainer.train()
    assert {name.split(".")[3] for name in run.gradients[0]} == {"language_model"}


@pytest.mark.parametrize("with_lora", [True, False])
def test_a_frozen_tower_runs_once_for_each_video_of_a_generation(files, with_lora):
    """For sampling, the old policy, the reference and two updates, and for two questions about one video."""
    rows = [files["rows"][0], files["rows"][1], files["rows"][1] | {"prompt": [{"role": "user", "content": "Why?"}]}]
    options = {"beta": 0.1, "gradient_accumulation_steps": 6, "options": {"freeze_tower": True}} | OFF_POLICY
    count_work(run := ours(files, rows=rows, with_lora=with_lora, **options))
    run.trainer.train()
    assert run.counts["patches"] == 3 * 4 * 6 + 2 * 4 * 4


def test_the_line_that_says_what_sharing_saved(files, capsys):
    ours(files, max_steps=2).trainer.train()
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "vlkernels" in line]
    assert line.startswith("vlkernels is on in TRL's GRPOTrainer: 8 rows run as ")


def test_groups_that_arrive_split_are_said_once(files):
    run = ours(files, per_device_train_batch_size=1, gradient_accumulation_steps=1, steps_per_generation=4, max_steps=3)
    with pytest.warns(UserWarning, match="groups arrive split; make per_device_train_batch_size") as said:
        run.trainer.train()
    assert sum("vlkernels" in str(one.message) for one in said) == 1


def test_resuming_gives_the_same_step(files):
    whole = ours(files, max_steps=2, save_strategy="steps", save_steps=1, with_lora=True)
    whole.trainer.train()
    resumed = ours(files, max_steps=2, with_lora=True)
    resumed.completions.append([])
    resumed.trainer.train(f"{whole.trainer.args.output_dir}/checkpoint-1")
    torch.testing.assert_close(resumed.gradients[0], whole.gradients[1])


def test_a_streamed_dataset_in_bf16(files):
    rows = datasets.Dataset.from_list(files["rows"]).to_iterable_dataset()
    run = ours(files, rows=rows, bf16=True, beta=0.1, remove_unused_columns=True, with_lora=True)
    run.trainer.train()
    assert run.trainer._sharing.tokens > 8 * 70, "with the videos"
    assert all(one.isfinite().all() and one.any() for one in run.gradients[0].values())
