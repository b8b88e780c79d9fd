"""Sampling on models whose positions, adapters or sharding differ from the usual ones."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import MistralConfig

import vlkernels as vlk
from instruments.generic_models import TEXT as SIZES
from instruments.generic_models import generic_model, generic_prompt
from tests.generation.comparing import assert_same_samples
from tests.generation.test_decoding import graphs, short  # noqa: F401
from tests.support.attention import DEVICE
from tests.support.models import new_model, with_lora
from tests.support.ranks import run_ranks
from vlkernels.generation import decoding

TEXT = {"input_ids": torch.arange(40, 61)[None]}
OPTIONS = {"stop_tokens": [], "seed": 0}


def assert_logprobs_are_trainings(model, prompts, **options):
    groups = vlk.sample_groups(model, prompts, 2, 4, **OPTIONS, **options)
    with torch.no_grad():
        expected = vlk.completion_logprobs(model, prompts, [group.tokens for group in groups])
    sampled = torch.stack([logprobs for group in groups for logprobs in group.logprobs])
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)


@pytest.fixture
def text_and_video(monkeypatch):
    """Each in a prefill of its own, as long prompts are."""
    monkeypatch.setattr("vlkernels.generation.schedule._SHORT_PACK", 0)
    return [TEXT, generic_prompt("qwen2_vl")]


@pytest.mark.parametrize("max_sequences", [1, 4])
@pytest.mark.parametrize("order", [1, -1])
def test_text_with_one_position_axis_is_sampled_beside_a_video_with_three(text_and_video, order, max_sequences):
    model = vlk.patch(generic_model("qwen2_vl").to(DEVICE).eval())
    assert_logprobs_are_trainings(model, text_and_video[::order], max_sequences=max_sequences)


@pytest.mark.usefixtures("short")
def test_a_graph_of_text_is_captured_again_when_a_video_joins(text_and_video, graphs):  # noqa: F811
    model = vlk.patch(generic_model("qwen2_vl").to(DEVICE).eval())
    sample = partial(vlk.sample_groups, model, text_and_video, 1, 4, max_sequences=1, **OPTIONS)
    assert_same_samples(sample(cuda_graph=True), sample(cuda_graph=False))
    assert graphs["captures"] == 2


def test_fractional_positions_after_a_video_are_not_rounded():
    model = generic_model("qwen2_vl").to(DEVICE).eval()
    stock = model.model.compute_3d_position_ids

    def positions(*args, **kwargs):
        whole = stock(*args, **kwargs)
        return None if whole is None else whole + 0.5 * (torch.arange(whole.shape[-1], device=DEVICE) > 4)

    model.model.compute_3d_position_ids = positions
    assert_logprobs_are_trainings(vlk.patch(model), [generic_prompt("qwen2_vl")])

    prompts, groups = [TEXT, generic_prompt("qwen2_vl")], [[[5, 6, 7]], [[8, 9, 10]]]
    with torch.no_grad(), vlk.shared_prompts(model, prompts) as kept:
        found, expected = (vlk.completion_logprobs(model, given, groups) for given in (kept, prompts))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_layers_that_share_loras_first_matrix_keep_their_own_second():
    model = with_lora(new_model()).eval()
    first, second = (layer.self_attn.o_proj for layer in model.get_base_model().model.language_model.layers[:2])
    second.lora_A["default"].weight = first.lora_A["default"].weight
    assert_logprobs_are_trainings(vlk.patch(model), [TEXT])


def _obstacles(rank):
    mesh, obstacles = dist.device_mesh.init_device_mesh("cpu", (1,)), []

    def eager(state, device, warn, obstacle):
        obstacles.append(obstacle)
        return mock.Mock(side_effect=lambda step: step(), is_eager=True)

    for has_root in (True, False):
        model = vlk.patch(new_model(device="cpu", num_hidden_layers=1))
        for module in (*model.model.language_model.layers, *[model] * has_root):
            fully_shard(module, mesh=mesh)
        as_on_a_gpu = {"on_gpu": lambda _: True, "uses_kernel": lambda *_: True, "FEWEST_STEPS": 1}
        with (
            mock.patch.multiple(decoding, GraphedStep=eager, **as_on_a_gpu),
            mock.patch.object(decoding, "is_in_torch_dispatch_mode", return_value=False),  # the ranks' recorder
        ):
            vlk.sample_group(model, TEXT, 1, 2, **OPTIONS)
    return obstacles


@pytest.mark.slow
def test_a_step_that_would_call_a_root_of_fsdp_is_not_captured():
    ((with_root, without),) = run_ranks(1, _obstacles)
    assert with_root is None
    assert "the model that was passed is not" in without


def test_each_prompt_meets_a_length_limit_with_its_own_new_tokens():
    model = vlk.patch(generic_model(MistralConfig(**SIZES, sliding_window=32)).to(DEVICE).eval())
    prompts = [{"input_ids": torch.arange(3, 3 + length)[None]} for length in (28, 4)]
    groups = vlk.sample_groups(model, prompts, 1, [4, 28], **OPTIONS)
    assert [len(group.tokens[0]) for group in groups] == [4, 28]
    with pytest.raises(ValueError, match="33 tokens"):
        vlk.sample_groups(model, prompts, 1, [4, 29], **OPTIONS)
