"""`check_rollout`, on prompts that the real processor made in the ways that trainers and engines come to differ."""

import math
from functools import cache

import pytest
import torch

import vlkernels as vlk
from tests.support.models import image, processor, prompt
from tests.support.rollouts import generated_video

START, PAD, END = "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"


def ids_of(text):
    return processor().tokenizer(text)["input_ids"]


@cache
def clip_text(frames=8, width=96, fps=2.0):
    """A clip as the processor expands it, without the template's marks around it."""
    return processor().decode(
        vlk.video_prompt(processor(), PAD, generated_video(frames, 64, width, fps=fps))["input_ids"][0]
    )


def chat(clip, question="What happens?"):
    return f"<|im_start|>user\n{clip}{question}<|im_end|>\n"


def check(trainer_logprobs, rollout_logprobs, **bounds):
    return vlk.check_rollout(processor(), [{"input_ids": [[1]]}], [[1]], trainer_logprobs, [rollout_logprobs], **bounds)


@pytest.mark.parametrize(
    ("rollout", "cause"),
    [
        (lambda: chat(clip_text().replace(PAD, clip_text(), 1)), "rollout's ids were expanded twice"),
        (lambda: chat(clip_text().replace(PAD, clip_text())), "rollout's ids were expanded twice"),
        (lambda: chat(START + PAD + END), "rollout's placeholders were not expanded"),
        (lambda: chat(START + clip_text() + END), "rollout keeps the outer vision tokens"),
        (lambda: chat(clip_text(fps=24.0)), "timestamps differ, first with 0.2 seconds in the trainer and 0.0"),
        (lambda: chat(clip_text(frames=4)), "frame count differs, with 4 frame pairs in the trainer and 2"),
        (lambda: chat(clip_text(frames=16, fps=4.0)), "frame count differs, with 4 frame pairs in the trainer and 8"),
        (lambda: chat(clip_text(width=64)), "frame size differs, with 6 tokens .* in the trainer and 4"),
        (lambda: chat(clip_text(), "What is it?"), "text differs from token .*What happens.*What is it"),
        (lambda: chat(clip_text()).rpartition(PAD * 3)[0], "rollout's ids are only a part"),
        (lambda: "", "frame count differs"),
    ],
)
def test_the_cause_of_a_different_prompt_is_named_before_any_logprob_is_read(rollout, cause):
    prompts = [{"input_ids": [[1]]}, {"input_ids": torch.tensor([ids_of(chat(clip_text()))])}]
    with pytest.raises(ValueError, match=f"prompt 1 has .*{cause}"):
        vlk.check_rollout(processor(), prompts, [[1], ids_of(rollout())], None, [[], []])


def test_the_trainers_side_and_images_are_named_too():
    with pytest.raises(ValueError, match="trainer keeps the outer"):
        vlk.check_rollout(
            processor(),
            [{"input_ids": ids_of(chat(START + clip_text() + END))}],
            [ids_of(chat(clip_text()))],
            None,
            [[]],
        )
    once = prompt(image())
    text = processor().decode(once["input_ids"][0]).replace("<|image_pad|>", "<|image_pad|>" * 6, 1)
    with pytest.raises(ValueError, match="trainer's ids were expanded twice"):
        vlk.check_rollout(processor(), [{"input_ids": ids_of(text)}], [once["input_ids"]], None, [[]])


def test_the_estimates_approach_the_exact_divergences():
    rollout, trainer = torch.tensor([0.5, 0.3, 0.15, 0.05]), torch.tensor([0.3, 0.3, 0.1, 0.3])
    tokens = torch.repeat_interleave((1000 * rollout).round().long())  # a sample with exactly the rollout's frequencies
    report = check(trainer.log()[None, tokens], [rollout.log()[tokens]])

    def kl(first, second):
        return (first * (first / second).log()).sum().item()

    middle = (rollout + trainer) / 2
    assert report.kl == pytest.approx(kl(rollout, trainer), rel=1e-5)
    assert report.js == pytest.approx((kl(rollout, middle) + kl(trainer, middle)) / 2, rel=1e-5)
    assert (report.tokens, report.max_gap, report.ok) == (1000, pytest.approx(math.log(6)), True)


def test_padding_is_left_out_on_both_sides():
    padded = {"input_ids": torch.tensor([[0, 5, 6]]), "attention_mask": torch.tensor([[0, 1, 1]])}
    trainer = torch.tensor([[-1.0, -2.0], [-3.0, 77.0], [77.0, 77.0]], requires_grad=True)
    report = vlk.check_rollout(processor(), [padded], [(5, 6)], trainer, [[[-1.0, -2.3], torch.tensor([-3.0]), []]])
    assert (report.tokens, report.mean_gap, report.max_gap) == (3, pytest.approx(0.1), pytest.approx(0.3))
    assert check(torch.zeros(0, 0), [], max_js=0).ok


@pytest.mark.parametrize(("bound", "figure"), [("max_gap", "max_gap"), ("max_kl", "kl"), ("max_js", "js")])
def test_a_bound_that_is_passed_gets_a_warning(bound, figure):
    logprobs = torch.tensor([[-1.0, -2.0]]), [[-1.1, -1.7]]
    value = getattr(check(*logprobs), figure)
    assert check(*logprobs, **{bound: value * 1.01}).ok
    with pytest.warns(UserWarning, match=f"{figure} is .* over the bound"):
        assert not check(*logprobs, **{bound: value * 0.99}).ok


@pytest.mark.parametrize("broken", [math.nan, -math.inf])
def test_a_broken_logprob_fails_without_any_bound(broken):
    with pytest.warns(UserWarning, match="1 of 2 log-probs are not finite"):
        assert not check(torch.zeros(1, 2), [[0.0, broken]]).ok


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check(torch.zeros(1, 2), [[0.0] * 3]), "pass the same completions"),
        (lambda: check(torch.zeros(2, 2), [[0.0]]), "has 1 completions"),
        (lambda: check(torch.zeros(1, 1), [[{5: -1.0}]]), "1-D sequence of numbers"),
        (lambda: check(torch.zeros(1, 1), [0.0]), "1-D sequence of numbers"),
        (lambda: check(torch.zeros(1, 1), [[0.0]], max_js=math.nan), "max_js must be"),
        (lambda: vlk.check_rollout(processor(), prompt(), [[1]], None, [[]]), "in brackets"),
        (lambda: vlk.check_rollout(processor(), [prompt()], [1, 2], None, [[]]), "one of each"),
        (lambda: vlk.check_rollout(None, [], [], None, []), "must be a Transformers processor or tokenizer"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
