"""A dense model in one spawned worker, with the shared-prompt back end and its kernel interpreted."""

from copy import deepcopy

import pytest
import torch

import vlkernels as vlk
from tests.integrations.engines.vllm_engine import CHUNK, PAIR_PATCHES, both_prompts, engine_for, logprobs_of
from tests.support.models import processor, prompt
from tests.support.rollouts import generated_video


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Switched on by the environment alone, with an engine core and a worker in processes of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLKERNELS_ENABLE", "1")
        patch.setenv("VLKERNELS_VISION_CHUNK", str(CHUNK))
        budget = {"size": {"shortest_edge": 4096, "longest_edge": 6 * 768 * 1024}, "cap_pixels_per_frame": True}
        options = {"limit_mm_per_prompt": {"image": 0, "video": 1}, "mm_processor_kwargs": {"videos_kwargs": budget}}
        with engine_for(
            tmp_path_factory.mktemp("dense"), attention_backend="VLKERNELS_SHARED_PROMPT", **options
        ) as engine:
            yield engine


def test_with_the_documented_budget_the_memory_profile_sees_the_chunked_tower(engine):
    engine.llm.collective_rpc("profile_memory")
    (seen,) = engine.llm.collective_rpc("seen")
    assert len(seen["patches"]) == 3
    assert max(seen["patches"]) <= 4 * 768


def test_a_group_on_180_frames(engine):
    request, trainer_prompt = both_prompts(generated_video(180))
    (output,), (seen,) = engine.generate([request])
    engine.assert_matches_transformers(output, trainer_prompt)
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 4
    assert seen["patches"] == [8 * PAIR_PATCHES] * 11 + [2 * PAIR_PATCHES]
    keys_read = [sum(stop - start for start, stop, *_ in tasks) for tasks in seen["tasks"]]
    assert len(output.prompt_token_ids) < min(keys_read) <= max(keys_read) < len(output.prompt_token_ids) + 4 * 36
    assert any(sum(request >= 0 for request in tasks[0][3:]) == 4 for tasks in seen["tasks"])

    (again,), (seen,) = engine.generate([request], n=1, tokens=2)
    engine.assert_matches_transformers(again, trainer_prompt)
    assert again.num_cached_tokens > len(again.prompt_token_ids) - 33


def test_groups_decode_while_others_prefill(engine):
    pairs = [both_prompts(generated_video(frames, seed=frames)) for frames in (21, 100)]
    alone = prompt(text="No pixels here.")
    pairs.insert(1, ({"prompt_token_ids": alone["input_ids"][0].tolist()}, alone))
    outputs, (seen,) = engine.generate([request for request, _ in pairs], n=2)
    for output, (_, trainer_prompt) in zip(outputs, pairs, strict=True):
        engine.assert_matches_transformers(output, trainer_prompt)
    assert set(seen["mixed"]) == {True, False}
    assert max(len({task[3] for task in tasks if task[4] >= 0}) for tasks in seen["tasks"]) > 1, "groups in one launch"
    assert len(set(map(tuple, seen["addresses"]))) == 1, "a CUDA graph would read a stale plan"


def test_the_request_gives_the_trainers_prompt_for_any_clip(engine):
    uneven = generated_video(5)
    uneven.metadata["frames_indices"] = [0.0, 0.4, 3.3, 7.75, 9.0]  # a variable frame rate
    for video, options in [
        (generated_video(1), {}),
        (uneven, {}),
        (generated_video(4, 70, 150, fps=29.97), {}),
        (generated_video(2, 32, 32, max_pixels=1024), {"keep_size": True}),
    ]:
        request, trainer_prompt = both_prompts(video, **options)
        (output,), _ = engine.generate([request], n=1, tokens=1)
        engine.assert_matches_transformers(output, trainer_prompt)


def test_check_rollout_on_the_engines_own_outputs(engine):
    request, trainer_prompt = both_prompts(generated_video(8))
    expanded = request | {"prompt_token_ids": trainer_prompt["input_ids"][0].tolist()}
    (right, twice), _ = engine.generate([request, expanded], n=2, tokens=2)
    completions = [torch.tensor(sample.token_ids) for sample in right.outputs]
    scored = vlk.completion_logprobs(vlk.patch(deepcopy(engine.model)), [trainer_prompt], [completions])
    logprobs = scored, [list(map(logprobs_of, right.outputs))]
    assert vlk.check_rollout(processor(), [trainer_prompt], [right.prompt_token_ids], *logprobs, max_gap=1e-4).ok
    with pytest.raises(ValueError, match="the rollout's ids were expanded twice"):
        vlk.check_rollout(processor(), [trainer_prompt], [twice.prompt_token_ids], *logprobs)
