"""Our GRPO trainer against TRL's own, on four gloo ranks under Accelerate."""

from unittest.mock import patch

import pytest
import transformers
from torch.utils._python_dispatch import _disable_current_modes

import vlkernels as vlk
from instruments.hosts.trl_run import QUIET, allow_fsdp_on_cpu, join_ranks
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.budgets import packs_of
from tests.integrations.trl.runs import ARGUMENTS, LOSS_TYPES, compared, count_work, ours, totals
from tests.support.ranks import run_ranks
from vlkernels.models.small import small_model, small_processor

# Each rank has half a group, and each CP group a whole one.
CP2 = {"ddp_backend": "gloo", "options": {"cp_size": 2}, "activation_checkpointing": False}
CP2 |= {"num_generations": 8, "gradient_accumulation_steps": 2}
OFF_POLICY = {"num_iterations": 2, "max_steps": 2, "beta": 0.1}
# Three groups of four on four ranks, so that the ranks have unequal numbers of prompts and packs.
UNEVEN = {"num_generations": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
FSDP = {"fsdp": True, "activation_checkpointing": True}


def _compare(rank, files, cases):
    join_ranks(rank, 4)
    allow_fsdp_on_cpu()
    errors = {}
    for name, case in cases.items():
        with packs_of(case.pop("max_tokens", None)):
            found, run = compared(files, **CP2 | case)
        assert run.is_fsdp2 == ("fsdp" in case)
        errors |= {f"{name}: {what}": error for what, error in found.items()}
    return errors


def _unrecorded(rank, function, *arguments):
    """Several times as fast, for runs that communicate as the recorded ones do."""
    with _disable_current_modes():
        return function(rank, *arguments)


def assert_cases(files, cases, record_property, recorded=True):
    for errors in run_ranks(4, *[_unrecorded] * (not recorded), _compare, files, cases, check=recorded):
        assert_small(errors, record_property)


def test_each_loss_at_dp2_cp2(files, record_property):
    assert_cases(files, {name: {"loss_type": name} for name in LOSS_TYPES}, record_property, recorded=False)


def test_ddp(files, record_property):
    cases = {
        "a reference, with text on one CP group": OFF_POLICY | {"rows": files["rows"][2:4]},
        "uneven": UNEVEN | {"options": {}, "rows": files["rows"][1:], "top_entropy_quantile": 0.5, "max_tokens": 100},
    }
    assert_cases(files, cases, record_property)


def test_fsdp2(files, record_property):
    frozen = {"options": {"cp_size": 2, "freeze_tower": True}, "with_lora": True}
    cases = {
        "all weights, uneven": FSDP
        | UNEVEN
        | {"options": {}, "rows": files["rows"][1:], "beta": 0.1, "max_tokens": 100},
        "LoRA": FSDP | OFF_POLICY | frozen,
    }
    assert_cases(files, cases, record_property)


def _with_defaults(rank, files):
    """Only the sizes are set, and what a CPU needs. A micro-batch has eight rows of uneven lengths."""
    join_ranks(rank, 2)
    with patch.dict(ARGUMENTS, QUIET | {"max_steps": 1, "max_completion_length": 6, "logging_steps": 1}, clear=True):
        errors, run = compared(files, ddp_backend="gloo", gradient_accumulation_steps=2)
    assert len({len(ids) for ids in run.completions[0]}) > 2
    return errors


@pytest.mark.slow
def test_trls_defaults_at_dp2(files, tmp_path, record_property):
    model = small_model(small_processor(), 64, num_hidden_layers=3)
    model.get_input_embeddings().weight.data[:, 0] = 4  # a constant channel, which stands in for a bias
    model.lm_head.weight.data[256:] = 0
    model.lm_head.weight.data[256:, 0] = -10  # with no top_k, only this keeps out the placeholders that stock dies of
    model.generation_config = transformers.GenerationConfig.from_pretrained(files["dense"])
    for part in (model, small_processor()):
        part.save_pretrained(tmp_path / "model")
    files = files | {"dense": str(tmp_path / "model")}
    for errors in run_ranks(2, _unrecorded, _with_defaults, files, check=False):
        assert_small(errors, record_property)


def _count(rank, files):
    join_ranks(rank, 4)
    sizes = {"num_generations": 16, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 32}
    options = {"options": {"freeze_tower": True}, "with_lora": True, "beta": 0.1, "max_completion_length": 1}
    count_work(run := ours(files, ddp_backend="gloo", shuffle_dataset=True, **sizes, **options))
    run.trainer.train()
    return totals(run)


def test_each_prompt_and_each_video_runs_once_at_dp4(files):
    """8 prompts x 16 at micro-batch 1, after TRL's sampler and its shuffle."""
    counts = run_ranks(4, _unrecorded, _count, files, check=False)[0]
    chats = [row["prompt"][0]["content"] for row in files["rows"]], [row["video"] for row in files["rows"]]
    content = [[{"video": video}] * bool(video) + [{"text": text}] for text, video in zip(*chats, strict=True)]
    prompts = [vlk.chat_prompt(small_processor(), [{"role": "user", "content": parts}]) for parts in content]
    patches = sum(one["video_grid_thw"].prod().item() for one in prompts if "video_grid_thw" in one)
    assert counts == {"video tokens": patches // 4, "patches": patches}


def _bad_file(rank, files):
    join_ranks(rank, 2)
    rows = [files["rows"][0], files["rows"][1] | {"video": "nowhere.mp4"}]
    with pytest.raises((ValueError, FileNotFoundError), match=r"nowhere\.mp4"):
        ours(files, rows=rows, ddp_backend="gloo", gradient_accumulation_steps=2).trainer.train()
    allow_fsdp_on_cpu()
    with pytest.raises(ValueError, match="fsdp_version 1"):
        ours(files, ddp_backend="gloo", fsdp=True, fsdp_config={"version": 1, "sync_module_states": False})


def test_a_bad_file_on_one_rank_stops_all_and_fsdp1_is_refused(files):
    run_ranks(2, _bad_file, files)
