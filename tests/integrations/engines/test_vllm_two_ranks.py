"""A MoE at tensor parallelism 2, with the encoder in data-parallel mode."""

import os
from unittest import mock

import pytest
from torchvision.transforms.functional import to_pil_image

import vlkernels as vlk
from tests.integrations.engines.vllm_engine import CHUNK, PAIR_PATCHES, QUESTION, both_prompts, engine_for
from tests.support.models import image, processor, prompt
from tests.support.rollouts import generated_video, mixed_chat
from vlkernels.integrations import vllm as plugin


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Switched on by a call, with the engine core in this process, as a colocated trainer has it."""
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLKERNELS_ENABLE="0"):
        plugin.enable(vision_chunk=CHUNK // 2)
        options = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data", "distributed_executor_backend": "mp"}
        with engine_for(tmp_path_factory.mktemp("moe"), experts=4, skip_mm_profiling=True, **options) as engine:
            yield engine


@pytest.mark.parametrize(("frames", "pairs"), [(180, [45, 45]), (14, [3, 4]), (2, [0, 1])])
def test_two_ranks_encode_half_of_one_video_each(engine, frames, pairs):
    request, trainer_prompt = both_prompts(generated_video(frames, seed=frames))
    (output,), ranks = engine.generate([request])
    engine.assert_matches_transformers(output, trainer_prompt)
    assert sorted(sum(seen["patches"]) / PAIR_PATCHES for seen in ranks) == pairs
    assert max(patches for seen in ranks for patches in seen["patches"]) <= CHUNK // 2
    assert not any(seen["tasks"] for seen in ranks), "the decode kernel is opt-in"


def test_two_ranks_deal_images_of_different_sizes(engine):
    images = [image(64, 64), image(160, 96, seed=1)]
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = processor().apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    request = {"prompt": chat, "multi_modal_data": {"image": [to_pil_image(pixels) for pixels in images]}}
    (output,), ranks = engine.generate([request], n=1)
    engine.assert_matches_transformers(output, prompt(*images, text=QUESTION))
    assert sorted(seen["patches"] for seen in ranks) == [[16], [60]]


def test_a_chat_prompt_with_several_videos_and_images(engine):
    trainer_prompt = vlk.chat_prompt(processor(), mixed_chat()[0])
    (output,), _ = engine.generate([plugin.video_request(processor(), trainer_prompt)], n=1, tokens=2)
    engine.assert_matches_transformers(output, trainer_prompt)
