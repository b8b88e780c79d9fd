"""Text-only Qwen3, dense and MoE, against the stock model."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    completions,
    mean_over_ranks,
    new_text_model,
    prompt,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    video,
    with_lora,
)
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.demo_models import with_checkpointing
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.models import family_of

PROMPTS = [{"input_ids": ids[None]} for ids in completions(40, 23, seed=5)]
GROUPS = [completions(5, 9, 1), completions(7, 2, seed=1)]
DISTINCT = 40 + 23 + 24
both_kinds = pytest.mark.parametrize("moe", [False, True], ids=["dense", "moe"])


def padded(side):
    rows = [torch.cat([p["input_ids"][0], c]) for p, group in zip(PROMPTS, GROUPS, strict=True) for c in group]
    ids = pad_sequence(rows, batch_first=True, padding_side=side).to(DEVICE)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side).to(DEVICE)
    return {"input_ids": ids, "attention_mask": mask}


@both_kinds
@pytest.mark.parametrize("setup", ["full", "checkpointed LoRA"])
def test_logprobs_and_gradients_with_each_token_run_once(moe, setup):
    model = new_text_model(moe)
    layer = model.model.layers[0]
    if setup != "full":
        model = with_lora(with_checkpointing(model), r".*\.(q|v|o)_proj").train()
    expected = values_and_gradients(model, stock_group_logprobs(model, PROMPTS, GROUPS))
    rows = record_rows(layer)
    vlk.patch(model, activation_budget="auto" if setup == "full" else "off")
    logprobs = vlk.completion_logprobs(model, PROMPTS, GROUPS)
    assert rows == [DISTINCT]
    assert_same(values_and_gradients(model, logprobs), expected)


@both_kinds
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_gives_the_stock_loss_logits_and_hidden_states(moe, side):
    model, batch = new_text_model(moe, **{"output_router_logits": True} if moe else {}), padded(side)
    real = batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)

    def results():
        loss = values_and_gradients(model, model(**batch, labels=labels).loss)
        return loss | {"logits": model(**batch).logits[real], "hidden": model.model(**batch).last_hidden_state[real]}

    expected, rows = results(), record_rows(vlk.patch(model).model.layers[0])
    assert_same(results(), expected)
    assert rows == [DISTINCT] * 3


def test_a_flattened_row_keeps_its_sequences_apart():
    model, parts = new_text_model(), completions(9, 4, 6)
    expected = torch.cat([model(input_ids=ids[None].to(DEVICE)).logits for ids in parts], 1)
    positions = torch.cat([torch.arange(len(ids)) for ids in parts])[None].to(DEVICE)
    logits = vlk.patch(model)(input_ids=torch.cat(parts)[None].to(DEVICE), position_ids=positions).logits
    assert_same({"logits": logits}, {"logits": expected})


@both_kinds
def test_samples_have_the_stock_logprobs_and_generate_still_works(moe):
    stock, model = new_text_model(moe).eval(), vlk.patch(new_text_model(moe).eval())
    samples = vlk.sample_group(model, PROMPTS[0], 3, 5, seed=0)
    for tokens, logprobs in zip(samples.tokens, samples.logprobs, strict=True):
        torch.testing.assert_close(logprobs, stock_logprobs(stock, PROMPTS[0], tokens), atol=1e-4, rtol=0)
    ids = PROMPTS[0]["input_ids"].to(DEVICE)
    assert torch.equal(*(one.generate(ids, max_new_tokens=3, do_sample=False) for one in (stock, model)))


def _on_a_rank(rank, moe, sharded):
    model = vlk.patch(new_text_model(moe, "cpu"), dist.group.WORLD)
    if sharded:
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model.model, model):
            fully_shard(module, mesh=mesh)
    rows = record_rows(model.model.layers[0])
    results = values_and_gradients(model, vlk.completion_logprobs(model, PROMPTS, GROUPS))
    results = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in results.items()}
    return results, rows[0], vlk.sample_group(model, PROMPTS[0], 2, 3, temperature=0).tokens[0]


@pytest.mark.parametrize(("moe", "sharded"), [(False, True), (True, False)], ids=["dense under FSDP2", "moe"])
def test_three_ranks(moe, sharded):
    stock = new_text_model(moe, "cpu")
    results, rows, sampled = zip(*run_ranks(3, _on_a_rank, moe, sharded), strict=True)
    expected = values_and_gradients(stock, stock_group_logprobs(stock, PROMPTS, GROUPS))
    assert_same(mean_over_ranks(results), expected)
    assert sum(rows) == DISTINCT
    greedy = stock.generate(PROMPTS[0]["input_ids"], max_new_tokens=3, do_sample=False)[0, -3:]
    assert all(torch.equal(tokens, greedy) for tokens in sampled)


@both_kinds
def test_sliding_windows_are_refused_by_name(moe):
    options = {"use_sliding_window": True, "sliding_window": 8} | ({} if moe else {"max_window_layers": 1})
    with pytest.raises(ValueError, match=f"{2 if moe else 1} of this model's 2 layers are sliding_attention"):
        vlk.patch(new_text_model(moe, **options))


def test_pixels_and_multimodal_positions_are_refused():
    model, ids = vlk.patch(new_text_model()), PROMPTS[0]["input_ids"]
    with pytest.raises(ValueError, match="pixel_values_videos was passed, but this model has no vision tower"):
        vlk.completion_logprobs(model, [prompt(video(2))], [completions(2)])
    with pytest.raises(ValueError, match=r"takes them as \[batch, length\]"):
        model(input_ids=ids, position_ids=torch.arange(40).expand(3, 1, -1))


def test_where_only_tuned_families_run_the_error_lists_them():
    with pytest.raises(TypeError, match=r"llama models here; it supports qwen3_vl, .*qwen3, qwen3_moe"):
        family_of(transformers.LlamaConfig())
