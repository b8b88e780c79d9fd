"""Trained weights and real footage, whose errors are far larger than a random model's. The models are downloaded."""

import json

import pytest
import torch

import vlkernels as vlk
from instruments.trained_models import VIDEO_MODEL, film, text_model_and_prompt, video_model_and_prompt
from tests.support.models import stock_group_logprobs, values_and_gradients
from tests.support.processes import run
from vlkernels.backends.transformers.demo_models import with_lora

pytestmark = pytest.mark.trained


def remember_results(encoder):
    """The frozen tower's blocks take most of a minute in bf16 on a CPU. They are stock on both sides."""
    seen, forward = [], encoder.forward

    def remembering(inputs_embeds, **options):
        same = (result for x, result in seen if x.dtype == inputs_embeds.dtype and torch.equal(x, inputs_embeds))
        if (result := next(same, None)) is None:
            seen.append((inputs_embeds, result := forward(inputs_embeds=inputs_embeds, **options)))
        return result

    encoder.forward = remembering


@pytest.fixture(scope="module", params=["SmolVLM2", "SmolLM2"])
def trained(request):
    """The model with LoRA, a prompt, two answers that it sampled, and stock's fp32 results for them."""
    model, prompt = video_model_and_prompt(1) if request.param == "SmolVLM2" else text_model_and_prompt()
    if request.param == "SmolVLM2":
        remember_results(model.model.vision_model.encoder)
    group = vlk.sample_group(vlk.patch(model), prompt, 2, 10, seed=0).tokens
    model = with_lora(vlk.unpatch(model), 8)
    return model, prompt, group, values_and_gradients(model, stock_group_logprobs(model, [prompt], [group]))


def errors(found, expected):
    """Of the log-probs and of all the gradients, each relative to its own size."""
    names = [["values"], [name for name in expected if name != "values"]]
    joined = [
        [torch.cat([side[name].flatten().float() for name in part]) for side in (found, expected)] for part in names
    ]
    return [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in joined]


def test_greedy_tokens_are_generates(trained):
    model, prompt, *_ = trained
    expected = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert vlk.sample_group(vlk.patch(model), prompt, 2, 16, temperature=0).tokens[1].tolist() == expected.tolist()
    assert len(set(expected.tolist())) > 5, "an answer, and not one token again and again"


def test_float32(trained, record_property):
    model, prompt, group, expected = trained
    found = values_and_gradients(model, vlk.completion_logprobs(vlk.patch(model), [prompt], [group]))
    worst = max(float((found[name] - want).abs().max() / want.abs().max()) for name, want in expected.items())
    record_property("errors", (*errors(found, expected), worst))
    assert found.keys() == expected.keys() and worst <= 2e-4


def test_bfloat16_is_within_twice_stocks_error(trained, record_property):
    """The published weights are bf16, so the fp32 results are those of the same weights."""
    model, prompt, group, expected = trained
    vlk.unpatch(model).bfloat16()
    stock = errors(values_and_gradients(model, stock_group_logprobs(model, [prompt], [group])), expected)
    ours = errors(values_and_gradients(model, vlk.completion_logprobs(vlk.patch(model), [prompt], [group])), expected)
    record_property("errors", (ours, stock))
    assert all(mine <= 2 * theirs for mine, theirs in zip(ours, stock, strict=True)), (ours, stock)


@pytest.mark.slow
def test_the_demo_on_our_triton_kernels(tmp_path):
    flags = f"--model {VIDEO_MODEL} --video {film()} --backend triton --frames 1 --group 2 --json".split()
    result = run("-m", "vlkernels", "demo", *flags, CUDA_VISIBLE_DEVICES="", VLKERNELS_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {report["kernels"][op] for op in ("attention", "logprob")} == {"triton"}
    assert max(report["max_logprob_error"], report["max_gradient_error"]) < 1e-3
