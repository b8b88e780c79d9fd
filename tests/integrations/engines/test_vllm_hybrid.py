"""Qwen3.5 in a real engine: a tower without DeepStack, and our back end on a cache shared with recurrent states."""

import pytest

from tests.integrations.engines.vllm_engine import CHUNK, PAIR_PATCHES, both_prompts, engine_for
from tests.support.models import new_recurrent_model
from tests.support.rollouts import generated_video


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its recurrent state takes as much as 96 tokens' keys and values, so vLLM enlarges the pages to that."""
    sizes = {"head_dim": 256, "num_key_value_heads": 1, "linear_key_head_dim": 64, "linear_value_head_dim": 128}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    sizes["rope_parameters"] = rope | {"mrope_interleaved": True}
    model = new_recurrent_model(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], **sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLKERNELS_ENABLE", "1")
        patch.setenv("VLKERNELS_VISION_CHUNK", str(CHUNK))
        options = {"attention_backend": "VLKERNELS_SHARED_PROMPT", "limit_mm_per_prompt": {"image": 0, "video": 1}}
        with engine_for(tmp_path_factory.mktemp("hybrid"), model=model, **options) as engine:
            yield engine


def test_groups_share_their_prompts_pages_and_match_transformers(engine):
    pairs = [both_prompts(generated_video(frames, seed=frames)) for frames in (40, 100)]
    outputs, (seen,) = engine.generate([request for request, _ in pairs], n=3)
    for output, (_, trainer_prompt) in zip(outputs, pairs, strict=True):
        engine.assert_matches_transformers(output, trainer_prompt)
    assert (max(seen["patches"]), sum(seen["patches"])) == (8 * PAIR_PATCHES, 70 * PAIR_PATCHES)
    shared = {task[1] for tasks in seen["tasks"] for task in tasks if task[4] >= 0}
    assert shared
    assert max(shared) % 96 == 0
    assert set(seen["mixed"]) == {True, False}
