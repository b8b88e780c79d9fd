"""The decoding step as a CUDA graph. Without a GPU, a stand-in replays the step's ops and none of its Python."""

import logging
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from transformers import AutoModelForImageTextToText

import vlkernels as vlk
from instruments.fake_gpu import fake_h100
from instruments.rollout_traces import sampling_without_values
from tests.generation.comparing import assert_same_samples
from tests.support.attention import DEVICE
from tests.support.fake_gpu import DeviceRules
from tests.support.fake_graphs import fake_graphs
from tests.support.models import new_model, new_recurrent_model, prompt, video, with_lora
from vlkernels.backends.transformers.demo_models import with_checkpointing
from vlkernels.generation import decoding, sampling
from vlkernels.ops.decode import plan

TEXT = {"input_ids": torch.arange(40, 61)[None]}
HYBRID = partial(new_recurrent_model, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
PLAIN = partial(new_model, num_hidden_layers=1)


@pytest.fixture
def graphs(monkeypatch):
    """The numbers of captures and replays. On a CPU, the decode kernel is the only one that is interpreted."""
    counts = Counter()
    if DEVICE == "cuda":
        for name, method in {"captures": "capture_begin", "replays": "replay"}.items():

            def counted(*args, name=name, real=getattr(torch.cuda.CUDAGraph, method), **kwargs):  # noqa: B008
                counts[name] += 1
                return real(*args, **kwargs)

            monkeypatch.setattr(torch.cuda.CUDAGraph, method, counted)
    else:
        monkeypatch.setattr(plan, "_H100_PROCESSORS", 1)
        for module in ("generation.decoding", "ops.decode", "ops.decode.plan"):
            monkeypatch.setattr(f"vlkernels.{module}.uses_kernel", lambda *_: True)
    with nullcontext(counts) if DEVICE == "cuda" else fake_graphs() as counts:
        yield counts


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(decoding, "FEWEST_STEPS", 3)


def assert_as_eager(model, n=1, tokens=5, asked=TEXT, **options):
    results = []
    for wanted in (True, False):
        torch.manual_seed(0)
        results.append(vlk.sample_group(model, asked, n, tokens, seed=3, cuda_graph=wanted, **options))
    assert all(map(torch.equal, results[0].tokens, results[1].tokens))
    torch.testing.assert_close(results[0].logprobs, results[1].logprobs, atol=1e-5, rtol=0)
    return results[0]


def test_replays_give_the_eager_samples_across_a_page_and_past_stops(graphs):
    model = vlk.patch(with_lora(with_checkpointing(HYBRID())).train())
    asked = {"input_ids": TEXT["input_ids"].repeat(1, 2)[:, :27]}
    group = assert_as_eager(model, 3, 9, asked, stop_tokens=range(0, 256, 11))
    lengths = sorted(map(len, group.tokens))
    assert lengths[0] < lengths[-1] == 9 or DEVICE == "cuda"
    assert graphs == {"captures": 1, "replays": lengths[-1] - 3}


def with_mlp(model, change):
    """Something that no hook shows."""
    mlp = model.model.language_model.layers[0].mlp
    mlp.forward = lambda x, forward=mlp.forward: change(forward(x))
    return model


def hooked():
    model = PLAIN()
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


def looping_experts():
    model = PLAIN(moe=True)
    model.set_experts_implementation("eager")
    return model


@pytest.mark.usefixtures("short")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (hooked, "Linear has a hook"),
        (looping_experts, "waits for the device"),
        (lambda: with_lora(PLAIN(), lora_dropout=0.5).train(), "random numbers"),
    ],
)
def test_what_a_graph_cannot_hold_is_never_captured(build, reason, graphs, caplog):
    with caplog.at_level(logging.INFO, "vlkernels"):
        vlk.sample_group(vlk.patch(build()), TEXT, 1, 4, seed=0)
    assert not graphs
    assert reason in caplog.text


@pytest.mark.usefixtures("short")
def test_a_replay_that_differs_is_dropped_and_leaves_no_trace_in_the_states(graphs, monkeypatch):
    model, step = HYBRID(), decoding.Decoder.step
    seen = []

    def noting_the_length(decoder, size):
        seen.append(len(decoder._batch.running[0].tokens))
        return step(decoder, size)

    monkeypatch.setattr(decoding.Decoder, "step", noting_the_length)
    with pytest.warns(UserWarning, match="its replay differs"):
        assert_as_eager(vlk.patch(with_mlp(model, lambda x: x + seen[-1] if x.shape[1] == 1 else x)))
    assert graphs == {"captures": 1, "replays": 1}


@pytest.mark.usefixtures("short")
def test_a_step_that_raises_in_the_capture_goes_on_eagerly(graphs):
    raised = []

    def once(x):
        if graphs["captures"] and not raised:
            raised.append(True)
            raise torch.OutOfMemoryError
        return x

    with pytest.warns(UserWarning, match="its capture raised"):
        assert_as_eager(vlk.patch(with_mlp(PLAIN(), once)), tokens=4)
    assert graphs == {"captures": 1}


@pytest.mark.usefixtures("short")
def test_samples_join_and_leave_a_graph_and_a_smaller_one_takes_over(graphs, monkeypatch):
    monkeypatch.setattr(decoding, "_GRAPH_SIZES", (1,))
    monkeypatch.setattr(decoding, "_STEPS_TO_SHRINK", 3)
    model, prompts = vlk.patch(HYBRID().eval()), [{"input_ids": torch.arange(n, 2 * n)[None]} for n in (3, 17, 5)]
    options = {"n": 1, "max_new_tokens": [5, 12, 4], "stop_tokens": [], "seed": 0, "max_sequences": 2}
    assert_same_samples(*(vlk.sample_groups(model, prompts, cuda_graph=on, **options) for on in (True, False)))
    assert graphs == {"captures": 2, "replays": 11 - 2 * 2}


@pytest.mark.parametrize("build", [new_model, partial(new_recurrent_model, moe=True)])
def test_a_step_on_a_gpu_moves_nothing_between_the_devices(build, monkeypatch):
    """Fake tensors also refuse every op whose result or shape depends on values."""
    config, rules, step, found = build(device="cpu").config, DeviceRules(), decoding.Decoder.step, []

    def watched(*arguments):
        with rules:
            found.append(step(*arguments))
        return found[-1]

    monkeypatch.setattr(sampling, "read_prompts", unset_fake_temporarily()(sampling.read_prompts))
    monkeypatch.setattr(decoding.Decoder, "step", watched)
    with fake_h100(), sampling_without_values():
        with torch.device("cuda"):
            model = vlk.patch(AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16))
        vlk.sample_group(model, TEXT, 4, 2, seed=0)
    (logits,) = found
    assert (logits.shape, logits.device.type, rules.copies) == ((4, config.text_config.vocab_size), "cuda", 0)
    assert rules.calls["searchsorted"]


@pytest.mark.gpu
@pytest.mark.parametrize("build", [new_model, partial(new_recurrent_model, head_dim=256)])
def test_a_long_group_in_bfloat16_is_replayed_bit_for_bit(build, graphs):
    model = vlk.patch(with_lora(build().bfloat16()).eval())
    for _ in range(2):
        assert_as_eager(model, 16, 124, prompt(video(40)), stop_tokens=[])
    assert graphs == {"captures": 2, "replays": 2 * 121}
