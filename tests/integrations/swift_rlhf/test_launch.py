"""`swift rlhf` with the plugin: its real rollouts, and what it refuses."""

from tests.integrations.swift_rlhf.runs import GivenRollouts, save_rows, train, trainer_for

# isort: split
import json
import os
from unittest.mock import patch

import pytest
from swift.trainers import TrainerFactory
from torch.utils._python_dispatch import _disable_current_modes

from instruments.hosts.trl_run import allow_deepspeed_on_cpu
from tests.integrations.trainers.comparing import assert_small, differences
from tests.support.ranks import run_ranks

SHORT = {"max_completion_length": 4, "gradient_accumulation_steps": 2, "top_k": 60, "init_weights": "false"}


@_disable_current_modes()
def _sampled_by_transformers(_, files, plugin):
    return train(files, plugin, rollouts=None, **SHORT)


def test_transformers_samples_the_same_completions_from_a_video_that_is_decoded_once(files, record_property):
    (ours,), (stock,) = (run_ranks(1, _sampled_by_transformers, files, plugin) for plugin in (True, False))
    assert_small(differences(ours.gradients[0], stock.gradients[0]), record_property)
    assert ours.counts == {"decoded": 1, "video tokens": 24}


@_disable_current_modes()
def _sampled_by_vllm(_, files):
    from instruments.hosts import vllm_stand_ins

    vllm_stand_ins.install()
    vllm_stand_ins.watch_frames((frames := []).append)
    os.environ["VLKERNELS_ENABLE"] = "1"
    budget = {"videos_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 2**16}}}
    engine = json.dumps(vllm_stand_ins.ENGINE_OPTIONS | {"mm_processor_kwargs": budget})
    flags = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_len": 512, "vllm_enforce_eager": True}
    flags |= {"vllm_engine_kwargs": engine, "log_rollout_offpolicy_metrics": True, "top_k": -1}
    return train(files, True, rollouts=None, **SHORT | flags), frames


def test_a_colocated_vllm_gets_the_trainers_frames_and_agrees_with_its_log_probs(files):
    ((run, frames),) = run_ranks(1, _sampled_by_vllm, files, check=False)
    assert len(frames) == 4 and len(set(frames)) == 1 and frames[0][0] == "torch.uint8"
    assert run.counts == {"decoded": 1, "video tokens": 24}
    assert run.logs[0]["rollout_correction/log_ppl_abs_diff"] < 1e-4


@_disable_current_modes()
def _refused(_, files, folder):
    def start(**flags):
        return trainer_for(
            folder, True, GivenRollouts(), model=files["text"], **{"dataset": files["questions"]} | flags
        )

    flags = {"neftune_noise_alpha": 5, "chord_sft_dataset": files["questions"], "tuner_type": "reft"}
    with pytest.raises(ValueError, match=r"(?s)--chord_sft_dataset.*--neftune_noise_alpha.*--tuner_type reft"):
        start(**flags)
    for variables, message in [
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "FSDP1: pass --fsdp fsdp2"),
        ({"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "ZeRO-3: pass --deepspeed zero2"),
    ]:
        with patch.dict(os.environ, variables), pytest.raises(ValueError, match=message):
            start()
    assert TrainerFactory.TRAINER_MAPPING["grpo"].startswith("swift.")
    with (
        patch.dict(TrainerFactory.TRAINER_MAPPING, grpo="mine.Trainer"),
        pytest.raises(ValueError, match="another plugin"),
    ):
        start()

    rows = save_rows(folder / "taught.jsonl", [("Why?", {"teacher_prompt": "Because. Why?"})] * 2)
    with pytest.raises(ValueError, match="teacher_prompt"):
        start(dataset=rows).train()
    allow_deepspeed_on_cpu()
    with pytest.raises(ValueError, match="ZeRO-3: pass --deepspeed zero2, or replace the flag with --fsdp fsdp2"):
        start(deepspeed="zero3", use_cpu=False)


def test_refusals_name_the_flags_to_change(files, tmp_path):
    run_ranks(1, _refused, files, tmp_path)
