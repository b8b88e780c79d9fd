"""`trajectory_logprobs` against the stock model, one trajectory at a time."""

import runpy
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

import vlkernels as vlk
from tests.support.models import (
    assert_same,
    completions,
    image,
    mean_over_ranks,
    new_model,
    new_text_model,
    processor,
    record_rows,
    values_and_gradients,
)
from tests.support.ranks import run_ranks

# Each letter is a turn's action. They part at the first, second, third and last turn, and two never do.
EPISODES = ["aaaa", "aaab", "aaba", "aabb", "abaa", "baaa", "bbaa", "aaaa"]
ACTIONS = {"a": "click(x=120, y=48)", "b": "type('weather today')"}
SCREEN_PATCHES = 4 * 6


def screen(history):
    """What some actions lead to. Two different histories lead to one screen."""
    return 99 if history in ("ab", "b") else int("1" + history.replace("a", "0").replace("b", "1"), 2)


def chat(episode, window=4):
    content = [{"role": "system", "content": "You operate a computer."}]
    for turn, action in enumerate(episode):
        shown = {"type": "image", "image": image(64, 96, screen(episode[:turn]))}
        parts = [shown] if turn >= len(episode) - window else [{"type": "text", "text": "(omitted)"}]
        content += [{"role": "user", "content": parts}, {"role": "assistant", "content": ACTIONS[action]}]
    return content


def trajectory(episode, window=4, scored_turns=4):
    messages = chat(episode, window)
    images = [part["image"] for m in messages[1::2] for part in m["content"] if "image" in part]
    inputs = dict(processor()(text=[processor().apply_chat_template(messages)], images=images, return_tensors="pt"))
    ids = inputs["input_ids"][0]
    ends = (ids == processor().tokenizer.convert_tokens_to_ids("<|im_end|>")).nonzero()[2::2, 0]
    mask = torch.zeros(len(ids), dtype=torch.bool)
    for end, action in list(zip(ends, episode, strict=True))[-scored_turns:]:
        mask[end - len(ACTIONS[action]) : end + 1] = True
    return inputs, mask


@cache
def batch(kind):
    if kind == "whole":
        return tuple(zip(*map(trajectory, EPISODES), strict=True))
    turns = [trajectory(episode[:turn], 2, 1) for episode in ("aaab", "abaa") for turn in range(1, 5)]
    return tuple(zip(*turns, strict=True))


def stock(model, trajectories, masks, temperature=1.0):
    """[trajectories, most scored, log-prob and entropy]"""
    rows = []
    for inputs, mask in zip(trajectories, masks, strict=True):
        inputs = {name: value.to(model.device) for name, value in inputs.items()}
        logprobs = (model(**inputs).logits[0, :-1][mask[1:]] / temperature).log_softmax(-1)
        chosen = logprobs.gather(1, inputs["input_ids"][0, mask][:, None])[:, 0]
        rows.append(torch.stack([chosen, -(logprobs.exp() * logprobs).sum(1)], 1))
    return pad_sequence(rows, batch_first=True)


@cache
def expected(kind):
    model = new_model(device="cpu")
    return values_and_gradients(model, stock(model, *batch(kind), 0.7))


def distinct(kind):
    """Tokens in the tree of all prefixes, patches of distinct screens, and distinct scored tokens."""
    nodes, screens, scored = {}, set(), set()
    for inputs, mask in zip(*batch(kind), strict=True):
        screens |= {part.numpy().tobytes() for part in inputs["pixel_values"].split(SCREEN_PATCHES)}
        features, node = iter(inputs["pixel_values"].split(4)), None
        for token, is_image, marked in zip(inputs["input_ids"][0], inputs["mm_token_type_ids"][0], mask, strict=True):
            node = nodes.setdefault((node, next(features).numpy().tobytes() if is_image else int(token)), len(nodes))
            scored |= {node} if marked else set()
    return len(nodes), len(screens) * SCREEN_PATCHES, len(scored)


def measured(rank, kind, device="cpu"):
    model = vlk.patch(new_model(device=device), dist.group.WORLD if rank is not None else None)
    parts = model.model.language_model.layers[0], model.model.visual.patch_embed, model.lm_head
    rows = [record_rows(part) for part in parts]
    scores = torch.stack(vlk.trajectory_logprobs(model, *batch(kind), 0.7, True), -1)
    counts = [sum(calls) for calls in rows]
    return values_and_gradients(model, scores), counts


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("kind", ["whole", "windows"])
def test_stock_values_with_each_prefix_and_screen_run_once(kind, ranks):
    results, counts = zip(*run_ranks(ranks, measured, kind) if ranks > 1 else [measured(None, kind)], strict=True)
    assert_same(mean_over_ranks(results), expected(kind))
    (tokens, patches, scored), (least_tokens, *least) = map(sum, zip(*counts, strict=True)), distinct(kind)
    assert least_tokens <= tokens <= 1.02 * least_tokens
    assert [patches, scored] == least


def test_changing_one_trajectorys_last_action_leaves_the_others_bit_identical():
    model, (trajectories, masks) = vlk.patch(new_model()), batch("whole")
    changed = trajectories[5] | {"input_ids": trajectories[5]["input_ids"].clone()}
    changed["input_ids"][0, -6] += 1
    with torch.no_grad():
        before = vlk.trajectory_logprobs(model, trajectories, masks)
        after = vlk.trajectory_logprobs(model, [*trajectories[:5], changed, *trajectories[6:]], masks)
    assert (before != after).any(1).tolist() == [index == 5 for index in range(8)]


@torch.no_grad()
def test_chat_prompts_padding_and_integer_masks_give_the_same():
    model, (inputs, mask) = vlk.patch(new_model()), trajectory("ab")
    plain = vlk.trajectory_logprobs(model, [inputs], [mask])
    as_chat = vlk.chat_prompt(processor(), chat("ab"), add_generation_prompt=False)
    padded = inputs | {key: pad(inputs[key], (3, 2)) for key in ("input_ids", "attention_mask", "mm_token_type_ids")}
    masks = [mask.tolist(), pad(mask, (3, 2)).long()[None], torch.zeros_like(mask)]
    results = vlk.trajectory_logprobs(model, [as_chat, padded, inputs], masks)
    torch.testing.assert_close(results, torch.cat([plain, plain, 0 * plain]), atol=1e-4, rtol=0)
    assert vlk.trajectory_logprobs(model, [], []).shape == (0, 0)


def test_text_trajectories_of_a_mixture_of_experts_with_their_balance_loss():
    model, (root, *tails) = new_text_model(moe=True), completions(20, 9, 9)
    ids = torch.stack([torch.cat([root, tail]) for tail in tails]).to(model.device)
    trajectories, masks = [{"input_ids": row[None]} for row in ids], [torch.arange(29) % 3 == 1] * 2
    balance = model(ids, output_router_logits=True).aux_loss
    want = values_and_gradients(model, stock(model, trajectories, masks)[..., 0] + balance)
    logprobs, balance = vlk.trajectory_logprobs(vlk.patch(model), trajectories, masks, return_aux_loss=True)
    assert_same(values_and_gradients(model, logprobs + balance), want)


def test_bad_masks_are_refused_with_the_numbers():
    model, (inputs, mask) = vlk.patch(new_model()), trajectory("a")
    tokens, is_image = len(mask), inputs["mm_token_type_ids"][0] == 1
    first, holed = int(is_image.nonzero()[0]), (torch.arange(tokens) != 3).long()[None]
    for second, masks, message in [
        (inputs, [mask, mask[1:]], rf"masks\[1\] has shape \({tokens - 1},\), but trajectory 1 has {tokens} tokens"),
        (inputs, [mask, torch.arange(tokens) == 0], f"trajectory 1 scores the first of its {tokens} tokens"),
        (inputs, [mask, is_image], f"trajectory 1 scores 6 placeholders.* at token {first} of {tokens}"),
        (inputs, [mask], "2 trajectories but 1 loss masks"),
        (inputs, [mask, torch.where(mask, 1, -100)], "holds -100"),
        (inputs | {"attention_mask": (torch.arange(tokens) < tokens - 3)[None]}, [mask] * 2, "scores 2 padding tokens"),
        (inputs | {"attention_mask": holed}, [mask] * 2, "zeros between the ones"),
        ({"input_ids": inputs["input_ids"]}, [mask] * 2, "trajectory 1 has 6 image placeholders, but no image pixels"),
        ({"input_ids": inputs["input_ids"].repeat(2, 1)}, [mask] * 2, "once for each trajectory"),
    ]:
        with pytest.raises(ValueError, match=message):
            vlk.trajectory_logprobs(model, [inputs, second], masks)
    with pytest.raises(TypeError, match="put a single trajectory in brackets"):
        vlk.trajectory_logprobs(model, inputs, mask)


def _with_masks_that_differ(rank):
    inputs, mask = trajectory("a")
    model = vlk.patch(new_model(device="cpu"), dist.group.WORLD)
    for other, message in [(mask.roll(-1), r"different (padding, loss masks|labels)"), (mask[1:], "has shape")]:
        with pytest.raises(ValueError, match=message):
            vlk.trajectory_logprobs(model, [inputs], [other if rank else mask])


def test_every_rank_raises_when_one_has_another_mask():
    run_ranks(2, _with_masks_that_differ)


def test_the_example_trains_on_the_logprobs_that_it_sampled(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["multi_turn.py", "--steps=2", "--episodes=3", "--turns=2"])
    runpy.run_path(str(Path(vlk.__file__).parents[1] / "examples/multi_turn.py"), run_name="__main__")
    gaps = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(gaps) == 2
    assert max(gaps) < 1e-4
