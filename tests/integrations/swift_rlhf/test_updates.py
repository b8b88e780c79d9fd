"""`swift rlhf` with the plugin against itself without it: the gradients, and all that it logs."""

from tests.integrations.swift_rlhf.runs import CLIPS, GivenRollouts, compared, on_and_off

# isort: split
import json

import torch

from tests.integrations.trainers.comparing import assert_small

FULL = {"tuner_type": "full"}
LORA = {"tuner_type": "lora", "init_weights": "false"}  # not zero at first, so the policy is not its reference
TEXT = LORA | {"model": "text", "dataset": "questions"}
OFF_POLICY = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.1}
# Three rows on each of two ranks, so that they have unequal numbers of prompts and packs.
UNEVEN = {"num_generations": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_tokens": 100}


def video_tokens(*clips):
    return sum(CLIPS[clip][0] // 2 * CLIPS[clip][1][0] * CLIPS[clip][1][1] // 32**2 for clip in clips)


def test_models_and_batches(files, record_property):
    cases = {
        "defaults": {},
        "all weights": FULL | {"freeze_vit": False, "freeze_aligner": False, "truncation_strategy": "delete"},
        "waves": LORA
        | {"beta": 0, "max_tokens": 150, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
        "two steps a generation": LORA | {"steps_per_generation": 8, "max_steps": 2, "learning_rate": 0.1},
        "two generations a step": LORA
        | {"steps_per_generation": 2, "eval_strategy": "steps", "eval_steps": 1}
        | {"per_device_eval_batch_size": 8},
        "turns": LORA | {"rollouts": GivenRollouts(turns=2), "loss_scale": "default"},
        "Qwen2.5-VL": FULL | {"model": "windows", "fps": 1.0, "freeze_vit": False},
        "moe": FULL | {"model": "moe"},
        "recurrent": LORA | {"model": "recurrent"},
        "generic, on video": LORA | {"model": "generic video"},
        "generic": LORA | {"model": "generic", "dataset": "questions"},
    }
    errors, (runs,) = compared(1, files, cases)
    assert_small(errors, record_property)
    for name in ("defaults", "all weights", "waves", "turns"):
        assert runs[name].counts == {"decoded": 2, "video tokens": video_tokens(0, 1)}, name
    assert runs["Qwen2.5-VL"].counts == {"decoded": 2, "video tokens": 2 * 6 + 2 * 4}


def test_losses(files, record_property):
    losses = {name: {"loss_type": name} for name in ("bnpo", "dr_grpo", "dapo", "cispo", "sapo")}
    cases = {name: TEXT | OFF_POLICY | flags for name, flags in losses.items()}
    cases["bnpo"] |= {"importance_sampling_level": "sequence", "overlong_filter": True, "temperature": 0.7}
    cases["dr_grpo"] |= {"importance_sampling_level": "sequence_token", "delta": 1.5, "epsilon_high": 0.28}
    cases["dapo"] |= {"top_entropy_quantile": 0.5, "log_entropy": True, "dynamic_sample": True, "beta": 0}
    cases["cispo"] |= {"rollout_importance_sampling_mode": "token_truncate", "advantage_estimator": "rloo"}
    cases["sapo"] |= {"rollout_importance_sampling_mode": "sequence_mask", "scale_rewards": "batch"}
    cases["padding-free"] = TEXT | {"padding_free": True}
    cases["on policy"] = TEXT | {"advantage_estimator": "reinforce_plus_plus", "log_rollout_offpolicy_metrics": True}
    assert_small(compared(1, files, cases)[0], record_property)


def test_ddp_and_fsdp2(files, record_property):
    fsdp = {"fsdp": "fsdp2", "gradient_checkpointing": False}
    corrected = {"rollout_importance_sampling_mode": "token_mask", "log_entropy": True}
    cases = {
        "DDP": LORA | corrected | {"dataset": "mixed"},
        "DDP, uneven": LORA | UNEVEN | corrected | {"rollouts": GivenRollouts(ranks_with_logprobs=1)},
        "FSDP2, LoRA": fsdp | LORA | OFF_POLICY | {"dataset": "mixed"},
        "FSDP2, uneven": fsdp | FULL | UNEVEN | {"freeze_vit": False},
    }
    errors, ranks = compared(2, files, cases)
    assert_small(errors, record_property)
    assert [run.wrapper[:4] for run in ranks[0].values()] == ["Dist", "Dist", "FSDP", "FSDP"]
    assert [+runs["DDP"].counts for runs in ranks] == [{"decoded": 2, "video tokens": video_tokens(0, 1)}, {}]


def test_deepspeed(files, record_property):
    tower = FULL | {"freeze_vit": False, "freeze_aligner": False}
    cases = {
        "ZeRO-1": LORA | OFF_POLICY | {"deepspeed": "zero1", "steps_per_generation": 2, "max_grad_norm": 0.5},
        "ZeRO-2, with text on one rank": tower | {"deepspeed": "zero2", "dataset": "mixed"},
        "ZeRO-2, uneven": tower | UNEVEN | {"deepspeed": "zero2", "beta": 0, "max_steps": 2, "learning_rate": 0.1},
    }
    errors, ranks = compared(2, files, cases)
    assert_small(errors, record_property)
    assert {run.wrapper for run in ranks[0].values()} == {"DeepSpeedEngine"}


def test_deepspeed_in_16_bits_has_at_most_twice_the_stock_error(files):
    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    scaled = json.dumps(sizes | {"zero_optimization": {"stage": 1}, "fp16": {"enabled": True, "loss_scale": 128}})
    flags = FULL | {"beta": 0, "gradient_accumulation_steps": 2}
    cases = {
        "fp32": flags,
        "bf16": flags | {"deepspeed": "zero2", "bf16": True, "torch_dtype": "bfloat16"},
        "fp16": flags | {"deepspeed": scaled, "fp16": True, "torch_dtype": "float16"},
    }
    ours, stock = (
        {case: torch.cat([one.flatten() for one in run.gradients[0].values()]) for case, run in runs.items()}
        for (runs,) in on_and_off(1, files, cases)
    )
    for case, scale in (("bf16", 1), ("fp16", 128)):  # DeepSpeed unscales in its step
        error, stock_error = ((runs[case] / scale - stock["fp32"]).norm() for runs in (ours, stock))
        assert error <= 2 * stock_error < stock["fp32"].norm() / 4, case
