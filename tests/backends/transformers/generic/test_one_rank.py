"""Models of no tuned family, against their own forward, one sample at a time."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import vlkernels as vlk
from instruments.budgets import budget_for_step
from instruments.generic_models import END, IMAGE, START, TEXT, generic_model, generic_prompt
from tests.backends.transformers.generic.comparing import NAMED, assert_same_gradients, mixed_groups
from tests.support.models import (
    assert_same,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    with_lora,
)
from vlkernels.backends.transformers.parts import parts_of
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.frameworks.transformers_releases import enable_checkpointing
from vlkernels.integrations.regroup import EncodedFrames, SampleStore, score_rows
from vlkernels.layout import rules
from vlkernels.ops.choice import served


def compare(model, prompts, groups, **options):
    expected = values_and_gradients(model, stock_group_logprobs(model, prompts, groups, 0.7))
    logprobs = vlk.completion_logprobs(vlk.patch(model, **options), prompts, groups, 0.7)
    assert_same_gradients(values_and_gradients(model, logprobs), expected)


def tower_calls(model):
    calls = []
    tower = next(module for name, module in model.named_modules() if name.endswith(("vision_model", "visual")))
    tower.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("name", NAMED)
def test_log_probs_and_every_gradient_are_stocks_and_each_prompt_token_runs_once(name):
    model, (prompts, groups) = generic_model(name), mixed_groups(name)
    compare(model, prompts, groups)
    rows = record_rows(model.get_decoder().layers[0].mlp)
    vlk.completion_logprobs(model, prompts, groups)
    assert rows == [sum(p["input_ids"].numel() for p in prompts) + sum(len(c) for group in groups for c in group)]


@pytest.mark.parametrize(
    "config",
    [
        tf.GraniteConfig(**TEXT, logits_scaling=4.0, embedding_multiplier=3.0),
        tf.Gemma3TextConfig(**TEXT, head_dim=16, sliding_window=64, final_logit_softcapping=1.0),
        tf.GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=2, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0),
        tf.DeepseekV3Config(
            **TEXT | {"num_key_value_heads": 4}, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16, q_lora_rank=16
        ),
    ],
    ids=["scaled logits", "capped logits and a long window", "learned positions", "latent attention"],
)
def test_what_a_model_does_around_its_layers_holds(config):
    model, (prompts, groups) = generic_model(config), mixed_groups("llama")
    compare(model, prompts, groups)
    greedy = model.generate(**prompts[0], max_new_tokens=6, do_sample=False, eos_token_id=None)[0, -6:]
    assert (
        vlk.sample_group(model, prompts[0], 2, 6, temperature=0, stop_tokens=[]).tokens[1].tolist() == greedy.tolist()
    )


def test_our_triton_kernels_serve_the_update_and_the_samples():
    model, prompt = generic_model("smolvlm"), generic_prompt("smolvlm")
    served.clear()
    compare(model, [prompt], mixed_groups("smolvlm")[1][:1], backend="triton")
    samples = vlk.sample_group(model, prompt, 2, 3, stop_tokens=[], seed=0)
    assert all("triton" in served[op] for op in ("attention", "logprob", "decode"))
    assert_same({"": torch.stack(samples.logprobs)}, {"": vlk.completion_logprobs(model, [prompt], [samples.tokens])})


@pytest.mark.parametrize("how", ["own", "reentrant", 1, 3, 6])
def test_lora_under_each_kind_of_checkpoint(how):
    model = with_lora(generic_model("glm4v"), r".*(language_model.*\.[qv]_proj|visual.*\.qkv)").train()
    runs = record_rows(model.get_decoder().layers[0].self_attn.q_proj)
    prompts, groups = mixed_groups("glm4v")
    if isinstance(how, str):
        enable_checkpointing(model, {"use_reentrant": how == "reentrant"})
        compare(model, prompts, groups, activation_budget="off")
    else:
        with budget_for_step(how):
            compare(model, prompts, groups, activation_budget="1GiB")
    assert runs[-1] == runs[-2] > 100, "the first layer ran on the pack twice"


def test_the_head_never_holds_all_the_logits(monkeypatch):
    monkeypatch.setattr("vlkernels.runtime.job.head_calls", lambda rows, size: 4 * rules.head_calls(rows, size))
    model, (prompts, groups) = generic_model(tf.GraniteConfig(**TEXT, logits_scaling=4.0)), mixed_groups("llama")
    compare(model, prompts, groups)
    rows = record_rows(model.lm_head)
    vlk.completion_logprobs(model, prompts, groups).sum().backward()
    assert len(rows) == 8 and max(rows) == 10  # of 37 scored tokens


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_within_twice_stocks_error(autocast):
    model, (prompts, groups) = generic_model("internvl").bfloat16(), mixed_groups("internvl")
    prompts = [{k: v.bfloat16().float() if v.is_floating_point() else v for k, v in p.items()} for p in prompts]
    exact = values_and_gradients(model.float(), stock_group_logprobs(model, prompts, groups))
    model.to(torch.float32 if autocast else torch.bfloat16)

    def errors(score):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            found = values_and_gradients(model, score(model, prompts, groups))
        return {name: (value - exact[name]).norm() for name, value in found.items() if exact[name].norm() > 1e-4}

    stock = errors(stock_group_logprobs)
    vlk.patch(model)
    assert [name for name, error in errors(vlk.completion_logprobs).items() if not error <= 2 * stock[name]] == []


def test_trajectories_with_a_later_image_and_a_sampled_placeholder():
    model, first = generic_model("smolvlm"), generic_prompt("smolvlm", frames=1)
    start, trajectories, masks = first["input_ids"][0].tolist(), [], []
    for seed in range(2):
        ids = torch.tensor([[*start, 20 + seed, 30, START, *[IMAGE] * 4, END, 7, 40, 41 + seed]])
        pixels = torch.cat([first["pixel_values"], generic_prompt("smolvlm", 5 + seed, 1)["pixel_values"]], 1)
        trajectories.append({"input_ids": ids, "pixel_values": pixels})
        masks.append(torch.tensor([0] * len(start) + [1, 1] + [0] * 7 + [1, 1]).bool())

    def stock(one, mask):
        logprobs = model(**one).logits[0, :-1].log_softmax(-1).gather(1, one["input_ids"][0, 1:, None])[:, 0]
        return logprobs[mask[1:]]

    expected = values_and_gradients(model, torch.stack(list(map(stock, trajectories, masks))))
    found = vlk.trajectory_logprobs(vlk.patch(model), trajectories, masks)
    assert_same_gradients(values_and_gradients(model, found), expected)

    # The stock model raises on a placeholder without features, so it is given the same embedding under another id.
    table = model.get_input_embeddings().weight.data
    table[IMAGE] = table[30]
    expected = stock(trajectories[0], masks[0])
    trajectories[0]["input_ids"][0, len(start) + 1] = IMAGE
    assert_same({"": vlk.trajectory_logprobs(model, trajectories[:1], masks[:1])[0, 2:]}, {"": expected[2:]})


@pytest.mark.parametrize("name", ["llama", "smolvlm", "glm4v", "qwen2_vl"])
def test_greedy_samples_are_generates_and_sampled_log_probs_are_the_trainers(name):
    model, prompt = generic_model(name), generic_prompt(name)
    greedy = model.generate(**prompt, max_new_tokens=20, do_sample=False, eos_token_id=None)[0, -20:]
    vlk.patch(model)
    assert vlk.sample_group(model, prompt, 2, 20, temperature=0, stop_tokens=[]).tokens[0].tolist() == greedy.tolist()
    samples = vlk.sample_group(model, prompt, 4, 20, stop_tokens=range(10), seed=0)
    padded = torch.nn.utils.rnn.pad_sequence(samples.logprobs, batch_first=True)
    assert len(set(map(len, samples.tokens))) > 1
    assert_same({"": padded}, {"": vlk.completion_logprobs(model, [prompt], [samples.tokens])})


def test_an_encoded_prompt_runs_no_tower_and_follows_a_trained_embedding_table():
    model, (prompts, groups) = vlk.patch(generic_model("qwen2_vl")), mixed_groups("qwen2_vl")
    assert vlk.encode_prompt(model, prompts[0]) is prompts[0], "the tower is trained"
    model.model.visual.requires_grad_(False)
    calls, encoded = tower_calls(model), [vlk.encode_prompt(model, prompt) for prompt in prompts]
    model.get_input_embeddings().weight.data.mul_(1.5)
    expected = values_and_gradients(model, stock_group_logprobs(model, prompts, groups))
    calls.clear()
    assert_same_gradients(values_and_gradients(model, vlk.completion_logprobs(model, encoded, groups)), expected)
    assert not calls

    with pytest.raises(ValueError, match="encoded with other ids"):
        vlk.completion_logprobs(model, [encoded[0] | {"input_ids": prompts[1]["input_ids"]}], groups[:1])
    next(model.model.visual.merger.parameters()).data.add_(1)
    with pytest.raises(ValueError, match="have changed since this prompt was encoded"):
        vlk.completion_logprobs(model, encoded, groups)


@pytest.mark.parametrize("with_positions", [False, True])
def test_a_trainers_padded_rows_share_their_prompt_and_a_frozen_towers_features(with_positions):
    model, (prompts, groups) = vlk.patch(generic_model("glm4v")), mixed_groups("glm4v")
    parts_of(model).tower.requires_grad_(False)
    assert {name.split(".")[1] for name, p in model.named_parameters() if not p.requires_grad} == {"visual"}
    expected, store, samples = stock_group_logprobs(model, prompts, groups), SampleStore(model.config), []
    for prompt, completion in ((p, c) for p, group in zip(prompts, groups, strict=True) for c in group):
        row, positions = sample_inputs(prompt, completion), None
        if with_positions and "video_grid_thw" in row:
            positions = torch.nn.functional.pad(model.model.get_rope_index(**row)[0][:, 0], (2, 0))
        ids = torch.nn.functional.pad(row["input_ids"][0], (2, 0))
        media, marks = copy.deepcopy(prompt), torch.ones_like(completion)
        samples.append(store.read(ids, marks, media, attention_mask=ids != 0, positions=positions))
    calls = tower_calls(model)
    with EncodedFrames().serving(model):
        for _ in range(2):
            assert_same({"": score_rows(model, samples).padded()[0]}, {"": expected})
    assert len(calls) == 3


def test_a_shared_token_counts_once_for_each_use_in_the_balance_loss():
    model, prompt = generic_model(tf.MixtralConfig(**TEXT, num_local_experts=4)), generic_prompt("llama")
    group = list(torch.randint(3, 90, (3, 5)))
    ids = torch.cat([sample_inputs(prompt, completion)["input_ids"] for completion in group])
    expected = values_and_gradients(model, model(input_ids=ids, output_router_logits=True).aux_loss)
    with budget_for_step(1):
        vlk.patch(model, activation_budget="1GiB")
        _, loss = vlk.completion_logprobs(model, [prompt], [group], return_aux_loss=True)
    assert_same_gradients(values_and_gradients(model, loss), expected)


def test_the_models_own_calls_stay_stock_and_unpatch_and_copies_work():
    model, (prompts, groups) = generic_model("smolvlm").train(), mixed_groups("smolvlm")
    before, config, state = model(**prompts[0]).logits, model.config.to_dict(), torch.get_rng_state()
    logprobs = vlk.completion_logprobs(vlk.patch(model), prompts, groups)
    assert torch.equal(torch.get_rng_state(), state) and all(module.training for module in model.modules())
    assert torch.equal(model(**prompts[0]).logits, before) and model.config.to_dict() == config
    twin = copy.deepcopy(model)
    vlk.unpatch(model).requires_grad_(False).lm_head.weight.zero_()
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(vlk.completion_logprobs(twin, prompts, groups), logprobs)


def test_threads_and_compiled_calls_get_their_own_results():
    model, (prompts, groups) = vlk.patch(generic_model("llama")), mixed_groups("llama")
    calls = [lambda: model(**prompts[0]).logits, lambda: vlk.completion_logprobs(model, prompts, groups)] * 8
    expected = [call() for call in calls[:2]] * 8
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda call: call(), calls), expected))
    model.model.layers[0].compile(backend="eager")
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(vlk.completion_logprobs(compiled, prompts, groups), expected[1])
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(**prompts[0]).logits, expected[0])
