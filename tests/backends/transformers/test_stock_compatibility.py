"""Models and calls that the stock model accepts, through PEFT, the Trainer and threads."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from peft import LoraConfig
from transformers.integrations.neftune import activate_neftune

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    completions,
    new_model,
    padded_batch,
    prompt,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    video,
    with_lora,
)
from vlkernels.backends.transformers.tuned import forward


def group():
    return [prompt(video(4, 64, 64), text="?")], [completions(3, 3)]


@pytest.mark.parametrize(
    "saved",
    [
        ["visual"],
        ["patch_embed", "pos_embed", "merger", "blocks.1", "blocks.2.attn", "blocks.3.norm2", "blocks.0.mlp"],
        ["layers.1", "layers.2.self_attn", "layers.3.mlp", "layers.3.self_attn.q_norm", "embed_tokens", "lm_head"],
    ],
)
@pytest.mark.parametrize("patch_first", [False, True])
def test_peft_saves_parts_whole(saved, patch_first):
    def wrapped(model):
        model = with_lora(model, r".*layers\.0\.self_attn\.q_proj", modules_to_save=saved)
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.data.mul_(1.1)  # or the original would pass for the copy
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def results(model, score):
        with torch.no_grad(), model.disable_adapter():
            reference = score(model, *group())
        return values_and_gradients(model, score(model, *group())) | {"reference": reference}

    model = wrapped(vlk.patch(new_model()) if patch_first else new_model())
    vlk.patch(model, vision_chunk=16, activation_budget="off")
    expected = results(wrapped(new_model()), stock_group_logprobs)
    patches = record_rows(model.base_model.model.model.visual.patch_embed)
    assert_same(results(model, vlk.completion_logprobs), expected)
    model(**padded_batch(*group()), use_cache=False)
    with torch.no_grad():
        model.generate(**padded_batch(*group()), max_new_tokens=1, pad_token_id=0)
    assert set(patches) == {16}
    assert not any("forward" in vars(module) for module in vlk.unpatch(model).modules())


def test_an_adapter_for_each_row():
    model = with_lora(new_model())
    model.add_adapter("b", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    batch = padded_batch(group()[0], [completions(3) * 3]) | {"adapter_names": ["default", "b", "__base__"]}
    expected = model.eval()(**batch).logits
    with pytest.warns(UserWarning, match="adapter_names"):
        assert_same({"": vlk.patch(model)(**batch).logits}, {"": expected})


def test_neftune_gives_stocks_noise_and_is_packed_in_evaluation():
    model, batch = new_model(), padded_batch(*group())
    activate_neftune(model, 5.0)

    def results():
        torch.manual_seed(3)
        return values_and_gradients(model, model(**batch).logits)

    expected, quiet = results(), model.eval()(**batch).logits
    assert_same({"": vlk.patch(model)(**batch).logits}, {"": quiet})
    model.train()
    with pytest.warns(UserWarning, match="NEFTune"):
        assert_same(results(), expected)


def test_the_trainers_metrics_get_logits(tmp_path):
    def metrics(model):
        def mean_logit(prediction):
            logits = prediction.predictions
            return {"logit": float(np.abs(logits[0] if isinstance(logits, tuple) else logits).mean())}

        batch = padded_batch(*group(), device="cpu")
        arguments = transformers.TrainingArguments(
            tmp_path, report_to=[], disable_tqdm=True, dataloader_pin_memory=False
        )
        trainer = transformers.Trainer(
            model, arguments, lambda _: batch | {"labels": batch["input_ids"]}, compute_metrics=mean_logit
        )
        found = trainer.evaluate([{"input_ids": 0}] * 2)
        AcceleratorState._reset_state(reset_partial_state=True)
        return found["eval_loss"], found["eval_logit"]

    assert metrics(vlk.patch(new_model())) == pytest.approx(metrics(new_model()), rel=1e-4)


@torch.no_grad()
def test_an_evaluation_can_go_without_logits(monkeypatch):
    batch = padded_batch(*group())
    batch["labels"] = batch["input_ids"]
    assert vlk.patch(new_model(), keep_logits=False).eval()(**batch).logits is None
    assert vlk.patch(new_model()).eval()(**batch, skip_logits=True).logits is None
    monkeypatch.setattr(forward, "_HUGE_LOGITS", 1000)
    with pytest.warns(UserWarning, match="keep_logits=True"):
        assert vlk.patch(new_model()).eval()(**batch).logits is None


def test_two_threads_keep_their_router_logits_apart():
    model = new_model(moe=True)
    batches = [{"input_ids": ids[None].to(DEVICE), "output_router_logits": True} for ids in completions(9, 9)]

    def routed(batch):
        output = model(**batch)
        return {"logits": torch.stack(output.router_logits), "loss": output.aux_loss}

    expected, both = list(map(routed, batches)), Barrier(2, timeout=60)
    for layer in vlk.patch(model).model.language_model.layers:
        layer.register_forward_hook(lambda *_: (both.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        for actual, wanted in zip(pool.map(routed, batches), expected, strict=True):
            assert_same(actual, wanted)


def test_results_can_be_edited_in_place():
    def edited(model, results, in_place):
        doubled = [result.mul_(2) if in_place else result * 2 for result in results]
        return values_and_gradients(model, torch.cat([result.view(-1) for result in doubled]))

    model, batch = vlk.patch(new_model(moe=True)), padded_batch(*group())
    for results in (
        lambda: vlk.completion_logprobs(model, *group(), return_entropy=True, return_aux_loss=True),
        lambda: [vlk.completion_logprobs(model, *group())],
        lambda: [model(**batch).logits, model(**batch, labels=batch["input_ids"]).loss],
        lambda: [model.model(**batch).last_hidden_state],
    ):
        assert_same(edited(model, results(), True), edited(model, results(), False))


def many(*shape):
    return torch.tensor(1).expand(shape)


TOO_LARGE = {
    "completions": lambda: ([{"input_ids": many(1, 5)}], [[many(10**7)] * 100]),
    "a tensor of completions": lambda: ([{"input_ids": many(1, 5)}], many(1, 10**6, 100)),
    "a range": lambda: ([{"input_ids": many(1, 5)}], [[range(10**9)]]),
    "prompts": lambda: ([{"input_ids": many(1, 10**7)}] * 100, [[many(1)]] * 100),
    "an array": lambda: ([{"input_ids": np.broadcast_to(1, (1, 10**9))}], [[many(1)]]),
    "positions": lambda: ([{"input_ids": many(1, 5), "position_ids": many(10**8, 1, 5)}], [[many(1)]]),
    "a grid": lambda: (
        [{"input_ids": many(1, 5), "pixel_values": many(10**9, 1536), "image_grid_thw": [[1, 10**4, 10**5]]}],
        [[many(1)]],
    ),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_the_token_limit_comes_before_any_copy(kind):
    model, arguments = vlk.patch(new_model()), TOO_LARGE[kind]()
    tracemalloc.start()  # it sees numpy, in which packs are planned
    try:
        with pytest.raises(ValueError, match="limit of 16,777,216"):
            vlk.completion_logprobs(model, *arguments)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
