"""Qwen3.5, dense and MoE, against the stock model."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_bfloat16_within_twice_stocks_error,
    assert_same,
    completions,
    mean_over_ranks,
    new_recurrent_model,
    padded_batch,
    prompt,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    video,
    with_lora,
)
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.demo_models import with_checkpointing
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.models import family_of
from vlkernels.ops.choice import served
from vlkernels.runtime import recurrence

slow = pytest.mark.slow
both_kinds = pytest.mark.parametrize("moe", [False, True], ids=["dense", "moe"])


@cache
def groups():
    """One video under two questions, and a prompt and completions that are shorter than the convolution."""
    short = {"input_ids": torch.tensor([[7, 8]]), "attention_mask": torch.ones(1, 2, dtype=torch.int64)}
    prompts = [prompt(video(8)), prompt(video(8), text="Why?"), short | {"mm_token_type_ids": 0 * short["input_ids"]}]
    return prompts, [completions(70, 1, 2), completions(3, seed=1), completions(4, 2, seed=2)]


@cache
def tree():
    """Turns that part one and two tokens after a fork, so that a convolution's window spans three segments."""
    tails = [[1, 2, 3, 4], [1, 5], [1, 2, 3, 6], [9] * 20 + [1, 2, 3], [9] * 20 + [4], [1, 2], [1]]
    trajectories = [sample_inputs(prompt(video(4)), torch.tensor(tail)) for tail in tails]
    sizes = [(one["input_ids"].shape[1], len(tail)) for one, tail in zip(trajectories, tails, strict=True)]
    return trajectories, [torch.arange(size) >= size - scored - 2 for size, scored in sizes]


def stock_tree_logprobs(model):
    rows = []
    for one, scored in zip(*tree(), strict=True):
        one = {name: value.to(model.device) for name, value in one.items()}
        logprobs = model(**one, use_cache=False).logits[0, :-1].log_softmax(-1)
        rows.append(logprobs.gather(1, one["input_ids"][0, 1:, None])[scored[1:], 0])
    return pad_sequence(rows, batch_first=True)


@cache
def stock_results(moe, shape):
    model = new_recurrent_model(moe, "cpu")
    logprobs = stock_group_logprobs(model, *groups()) if shape == "groups" else stock_tree_logprobs(model)
    return values_and_gradients(model, logprobs)


def packed_results(model, shape):
    model.zero_grad()  # after the forward, FSDP2 shows the root's gathered weights, which have none
    logprobs = (
        vlk.completion_logprobs(model, *groups()) if shape == "groups" else vlk.trajectory_logprobs(model, *tree())
    )
    results = values_and_gradients(model, logprobs)
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in results.items()}


@both_kinds
@pytest.mark.parametrize("shape", ["groups", "tree"])
def test_logprobs_and_every_gradient_with_one_call_for_each_level(moe, shape, monkeypatch):
    calls, rule = [], recurrence.delta_rule
    monkeypatch.setattr(recurrence, "delta_rule", lambda *args: calls.append(list(args[6])) or rule(*args))
    assert_same(packed_results(vlk.patch(new_recurrent_model(moe)), shape), stock_results(moe, shape))
    levels = calls[: len(calls) // 3]
    # The second question and its one completion are one segment.
    assert [len(level) for level in levels] == ([2, 4, 3] if shape == "groups" else [1, 2, 4, 1, 2])


@pytest.mark.parametrize(("function", "place"), [("delta_rule", 5), ("convolve", 2)], ids=["state", "history"])
def test_the_comparison_notices_a_detached_past(function, place, monkeypatch):
    real = getattr(recurrence, function)
    monkeypatch.setattr(
        recurrence, function, lambda *args: real(*args[:place], args[place].detach(), *args[place + 1 :])
    )
    results, expected = packed_results(vlk.patch(new_recurrent_model()), "groups"), stock_results(False, "groups")
    assert_same({"values": results["values"]}, {"values": expected["values"]})
    with pytest.raises(AssertionError):
        assert_same(results, expected, tolerance=0.05)


def _on_a_rank(rank, moe, setup):
    budget = "auto" if setup == "bare" else "off"
    model = vlk.patch(new_recurrent_model(moe, "cpu"), dist.group.WORLD, activation_budget=budget)
    if setup == "checkpointed under FSDP2":
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*with_checkpointing(model).train().model.language_model.layers, model):
            fully_shard(module, mesh=mesh)
    channels, convolve = [], recurrence.convolve
    recurrence.convolve = lambda x, *args: channels.append(x.shape[1]) or convolve(x, *args)
    return packed_results(model, "groups"), packed_results(model, "tree"), max(channels, default=0)


@pytest.mark.parametrize(
    ("moe", "setup", "channels"),
    [
        pytest.param(False, "bare", [64, 64], marks=slow),
        pytest.param(True, "bare", [64, 64], marks=slow),
        pytest.param(False, "checkpointed under FSDP2", [64, 64, 0]),
        pytest.param(True, "bare", [64, 64, 0], marks=slow),
        pytest.param(False, "bare", [48, 48, 48, 48, 0], marks=slow),
    ],
)
def test_ranks_each_run_some_heads(moe, setup, channels):
    *by_shape, seen = zip(*run_ranks(len(channels), _on_a_rank, moe, setup), strict=True)
    for shape, results in zip(("groups", "tree"), by_shape, strict=True):
        assert_same(mean_over_ranks(results), stock_results(moe, shape))
    assert list(seen) == channels  # of 128


def test_a_perturbed_sequence_leaves_the_others_bit_identical():
    model, prompts = vlk.patch(new_recurrent_model()), [prompt(video()), prompt(video(seed=1))]
    first, second = completions(5, 2), completions(3, 4, seed=1)
    with torch.no_grad():
        before = vlk.completion_logprobs(model, prompts, [first, second])
        sibling = vlk.completion_logprobs(model, prompts, [[255 - first[0], first[1]], second])
        other = vlk.completion_logprobs(model, [prompt(video(seed=2)), prompts[1]], [first, second])
    assert [torch.equal(*rows) for rows in zip(before, sibling, strict=True)] == [False, True, True, True]
    assert [torch.equal(*rows) for rows in zip(before, other, strict=True)] == [False, False, True, True]


@pytest.mark.parametrize(("moe", "tower"), [(False, True), (True, False)], ids=["dense", "text-only moe"])
def test_checkpointed_lora_on_the_recurrent_layers(moe, tower):
    model = with_checkpointing(new_recurrent_model(moe, tower=tower))
    model = with_lora(model, r".*\.(in_proj_[a-z]+|out_proj|q_proj|v_proj)").train()
    prompts = [prompt(video()) if tower else {"input_ids": completions(40)[0][None]}]
    expected = values_and_gradients(model, stock_group_logprobs(model, prompts, [completions(5, 1)]))
    logprobs = vlk.completion_logprobs(vlk.patch(model, activation_budget="off"), prompts, [completions(5, 1)])
    assert_same(values_and_gradients(model, logprobs), expected)


@pytest.mark.parametrize(
    ("moe", "tower", "side"),
    [
        (True, True, "left"),
        (False, False, "right"),
        pytest.param(False, True, "right", marks=slow),
        pytest.param(True, False, "left", marks=slow),
    ],
)
def test_a_padded_batch_gives_the_stock_loss_and_logits(moe, tower, side):
    model, one = new_recurrent_model(moe, tower=tower), prompt(video(2)) if tower else prompt()
    batch = padded_batch([one], [completions(6, 2)], side) | ({"output_router_logits": True} if moe else {})
    real = batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)

    def results():
        loss = values_and_gradients(model, model(**batch, labels=labels).loss)
        return loss | {"logits": model(**batch).logits[real]}

    expected, rows = results(), record_rows(vlk.patch(model).get_decoder().layers[0])
    assert_same(results(), expected)
    assert rows == [one["input_ids"].shape[1] + 8] * 2


def test_a_flattened_row_keeps_its_sequences_apart():
    model, parts = new_recurrent_model(tower=False), completions(9, 2, 6)
    expected = torch.cat([model(input_ids=ids[None].to(DEVICE)).logits for ids in parts], 1)
    positions = torch.cat([torch.arange(len(ids)) for ids in parts])[None].to(DEVICE)
    logits = vlk.patch(model)(input_ids=torch.cat(parts)[None].to(DEVICE), position_ids=positions).logits
    assert_same({"logits": logits}, {"logits": expected})


def test_padding_within_a_row_goes_to_the_stock_decoder():
    model, ids = new_recurrent_model(), completions(9)[0][None].to(DEVICE)
    batch = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1, 1]], device=DEVICE)}
    expected = model(**batch).logits
    with pytest.warns(UserWarning, match="padding between the tokens of a sequence"):
        assert torch.equal(vlk.patch(model)(**batch).logits, expected)


def test_an_adapter_on_the_convolution_is_refused():
    model = vlk.patch(new_recurrent_model(tower=False))
    with pytest.warns(UserWarning, match="groups"):
        model = with_lora(model, r".*\.conv1d", r=128)
    with pytest.raises(ValueError, match="an adapter on a recurrent layer's conv1d"):
        vlk.completion_logprobs(model, [{"input_ids": torch.tensor([[1, 2]])}], [completions(2)])


def test_generate_is_unchanged():
    model, inputs = new_recurrent_model().eval(), {name: x.to(DEVICE) for name, x in prompt(video(2)).items()}
    expected = model.generate(**inputs, max_new_tokens=3, do_sample=False)
    assert torch.equal(vlk.patch(model).generate(**inputs, max_new_tokens=3, do_sample=False), expected)


@slow
def test_the_triton_kernels_give_the_stock_gradients():
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model, batch = (
        new_recurrent_model(tower=False, **layers),
        ([{"input_ids": completions(9)[0][None]}], [completions(2, 3)]),
    )
    expected = values_and_gradients(model, stock_group_logprobs(model, *batch))
    served.clear()
    logprobs = vlk.completion_logprobs(vlk.patch(model, backend="triton"), *batch)
    assert_same(values_and_gradients(model, logprobs), expected)
    assert [served[op] for op in ("norm_rotary", "rms_norm", "swiglu")] == [{"triton"}] * 3


def test_an_encoded_prompt_gives_the_stock_gradients():
    model, one, group = new_recurrent_model(), prompt(video(2)), [completions(3, 1)]
    model.model.visual.requires_grad_(False)
    expected = values_and_gradients(model, stock_group_logprobs(model, [one], group))
    rows, encoded = record_rows(model.model.visual.patch_embed), vlk.encode_prompt(vlk.patch(model), one)
    rows.clear()
    assert_same(values_and_gradients(model, vlk.completion_logprobs(model, [encoded], group)), expected)
    assert rows == []


def test_a_checkpoint_with_a_tower_is_served_when_loaded_as_a_text_model(tmp_path):
    new_recurrent_model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    batch = [{"input_ids": completions(9)[0][None]}], [completions(2, 3)]
    expected = stock_group_logprobs(model, *batch)
    vlk.patch(model).train()  # a loaded model may set its Hub kernels again here
    assert_same({"values": vlk.completion_logprobs(model, *batch)}, {"values": expected})


@slow
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast):
    # A sequence's first output is (q . k) v. Where that nearly vanishes, the norm after it magnifies one rounding
    # until it outweighs all the others, in either model. A larger epsilon leaves errors that can be compared.
    assert_bfloat16_within_twice_stocks_error(new_recurrent_model(rms_norm_eps=1e-3), *groups(), autocast)


def test_an_unknown_kind_of_layer_is_refused_by_name():
    model = new_recurrent_model()
    model.config.text_config.layer_types[3] = "indexed_attention"
    with pytest.raises(ValueError, match="1 of this model's 4 layers are indexed_attention"):
        vlk.patch(model)
    assert "forward" not in vars(model)


@pytest.mark.skipif(not hasattr(transformers, "Qwen4MoeConfig"), reason="this release has no Qwen4")
def test_qwen4_is_refused_for_its_token_selecting_attention():
    with pytest.raises(TypeError, match="whose indexed_attention layers cannot run on a pack"):
        family_of(transformers.Qwen4MoeConfig())
