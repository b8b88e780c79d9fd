"""The patched `model(**batch)` against the same call on the unpatched model."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    completions,
    mixed_groups,
    new_model,
    padded_batch,
    prompt,
    record_rows,
    values_and_gradients,
    video,
)
from vlkernels.backends.transformers.tuned import forward


def group_batch(side="right"):
    return padded_batch([prompt(video())], [completions(5, 3, 5)], side)


def assert_call_matches(model, batch, pick, **options):
    expected = values_and_gradients(model, pick(model(**batch)))
    assert_same(values_and_gradients(model, pick(vlk.patch(model, **options)(**batch))), expected)


def labels_for(batch):
    """Every real token that a real token predicts."""
    mask = batch["attention_mask"]
    return batch["input_ids"].masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)


@pytest.mark.parametrize(("moe", "side"), [(False, "left"), (False, "right"), (True, "left")])
def test_padded_batch(moe, side):
    model, batch = new_model(moe), padded_batch(*mixed_groups(), side)
    real = batch["attention_mask"].bool()
    assert_call_matches(model, batch, lambda output: output.logits[real], vision_chunk=60)
    assert not model(**batch).logits[~real].any()


def test_rows_share_their_prompt_and_video():
    model, batch = vlk.patch(new_model()), group_batch("left")
    patches, tokens = record_rows(model.model.visual.blocks[0]), record_rows(model.model.language_model.layers[0])
    model(**batch)
    assert (patches, tokens) == ([72], [prompt(video())["input_ids"].numel() + 13])


def test_text_with_gaps_in_the_mask():
    batch = padded_batch([prompt()], [completions(5, 3)], "left")
    batch["attention_mask"][0, 4:7] = 0
    assert_call_matches(new_model(), batch, lambda output: output.logits[batch["attention_mask"].bool()])


@pytest.mark.parametrize("axes", [2, 3, 4])
def test_given_positions_are_used(axes):
    batch = group_batch()
    positions = torch.randint(1, 50, (4, *batch["input_ids"].shape), device=DEVICE)
    batch["position_ids"] = positions[0] if axes == 2 else positions[:axes]
    assert_call_matches(new_model(), batch, lambda output: output.logits[batch["attention_mask"].bool()])


@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens_q"])
def test_flattened_batch(boundaries):
    model, batch = new_model(), padded_batch(*mixed_groups())
    real = batch["attention_mask"].bool()
    expected = values_and_gradients(model, model(**batch).logits[real])
    positions, _ = model.model.get_rope_index(**batch)
    text_positions = batch.pop("attention_mask").cumsum(1) - 1
    flat = batch | {key: batch[key][real][None] for key in ("input_ids", "mm_token_type_ids")}
    if boundaries == "position_ids":
        flat["position_ids"] = torch.cat([text_positions[None], positions])[:, real][:, None]
    else:
        flat["cu_seq_lens_q"] = flat["cu_seq_lens_k"] = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    tokens = record_rows(vlk.patch(model).model.language_model.layers[0])
    assert_same(values_and_gradients(model, model(**flat).logits[0]), expected)
    assert tokens[0] < 0.7 * real.sum()


def test_sequences_that_see_each_other_as_in_stock_are_warned_about():
    batch = {
        "input_ids": completions(10)[0][None].to(DEVICE),
        "position_ids": torch.arange(5, device=DEVICE).repeat(3, 1, 2),
    }
    with pytest.warns(UserWarning, match="see each other"):
        assert_call_matches(new_model(), batch, lambda output: output.logits)


@pytest.mark.parametrize("keep", [4, torch.tensor([0, 30, -3, 30])])
def test_logits_to_keep(keep):
    assert_call_matches(new_model(), group_batch() | {"logits_to_keep": keep}, lambda output: output.logits[[0, 2]])


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 77}, {"num_items_in_batch": torch.tensor(5)}, "shift"])
def test_labels_give_the_loss_without_logits(extra):
    model, batch = new_model(), group_batch("left")
    batch["labels"] = labels_for(batch)
    batch |= {"shift_labels": batch["labels"].clone()} if extra == "shift" else extra
    assert_call_matches(model, batch, lambda output: output.loss)
    scored = record_rows(model.lm_head)
    assert model(**batch).logits is None
    assert scored[0] < batch["input_ids"].shape[1] + 13


@pytest.mark.parametrize("cause", ["keep_logits", "own loss"])
def test_labels_with_logits(cause):
    model, batch = new_model(), group_batch()
    real = batch["attention_mask"].bool()
    if cause == "own loss":
        model.loss_function = lambda logits, labels, **_: logits[labels != -100].square().mean()
    batch["labels"] = labels_for(batch)
    assert_call_matches(model, batch, lambda out: out.loss + out.logits[real], keep_logits=cause == "keep_logits")


@pytest.mark.parametrize("by_config", [False, True])
def test_moe_loss_includes_the_balance_loss(by_config):
    model, batch = new_model(moe=True, router_aux_loss_coef=0.5), group_batch()
    real = batch["attention_mask"].bool().flatten()
    model.config.text_config.output_router_logits = by_config
    batch |= {"labels": labels_for(batch)} | ({} if by_config else {"output_router_logits": True})
    assert_call_matches(model, batch, lambda output: output.loss + torch.stack(output.router_logits)[:, real] / 100)


def test_inner_model_is_packed_too():
    model, batch = new_model(), group_batch()
    real = batch["attention_mask"].bool()
    expected = values_and_gradients(model, model.model(**batch).last_hidden_state[real])
    tokens = record_rows(vlk.patch(model).model.language_model.layers[0])
    assert_same(values_and_gradients(model, model.model(**batch).last_hidden_state[real]), expected)
    assert tokens[0] < real.sum() / 2


def test_output_has_the_stock_form():
    model, batch = new_model(), group_batch()
    stock = model(**batch)
    ours = vlk.patch(model)(batch.pop("input_ids"), **batch)
    assert type(ours) is type(stock)
    assert set(stock) - set(ours) <= {"video_outputs"}
    assert "rope_deltas" not in stock or torch.equal(ours.rope_deltas, stock.rope_deltas)
    assert torch.equal(model(**group_batch(), return_dict=False)[0], ours.logits)


def test_decoding_from_an_unbuilt_cache_is_refused():
    model, batch = vlk.patch(new_model()), group_batch()
    output = model(**batch)
    name = "cache" if "cache" in output else "past_key_values"
    with pytest.raises(ValueError, match="use_cache=True"):
        model(input_ids=batch["input_ids"][:, -1:], **{name: output[name]})
    assert name not in model(**batch, use_cache=False)


@pytest.mark.parametrize("types", ["zero", "from ids", "absent"])
def test_sampled_placeholder_in_a_batch(types):
    model, question = vlk.patch(new_model()), prompt(video())
    completion = torch.tensor([5, model.config.video_token_id, 7])
    batch = padded_batch([question], [[completion]])
    if types != "zero":
        batch["mm_token_type_ids"] = (
            None if types == "absent" else 2 * (batch["input_ids"] == model.config.video_token_id)
        )
    logprobs = model(**batch).logits[0, -4:-1].log_softmax(-1)[range(3), completion]
    torch.testing.assert_close(logprobs, vlk.completion_logprobs(model, [question], [[completion]])[0])


FALLBACKS = {
    "output_hidden_states": lambda model, batch: batch | {"output_hidden_states": True},
    "use_cache": lambda model, batch: batch | {"use_cache": True},
    "something_new": lambda model, batch: batch | {"something_new": 1},
    "predicted from padding": lambda model, batch: batch | {"labels": batch["input_ids"]},
    "inputs_embeds": lambda model, batch: {"inputs_embeds": model.get_input_embeddings()(batch["input_ids"]).detach()},
    "attention_mask": lambda model, batch: {
        "input_ids": batch["input_ids"][:, :5],
        "attention_mask": torch.ones(3, 1, 5, 5, dtype=torch.bool, device=DEVICE),
    },
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_other_calls_take_the_stock_path_with_one_warning(reason):
    model = new_model()
    batch = FALLBACKS[reason](model, group_batch("left"))
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_call_matches(model, batch, lambda output: output.logits)
        model(**batch)
    assert len([warning for warning in caught if "vlkernels" in str(warning.message)]) == 1


def test_huge_logits_are_warned_about_with_their_size(monkeypatch):
    monkeypatch.setattr(forward, "_HUGE_LOGITS", 50_000)
    model = vlk.patch(new_model())
    model(**group_batch(), logits_to_keep=6)
    with pytest.warns(UserWarning, match="GiB of logits.*logits_to_keep"):
        model(**group_batch())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"position_ids": torch.zeros(2, 3, 5, dtype=torch.long)}, "position_ids has shape"),
        ({"cu_seq_lens_q": torch.tensor([0, 5])}, "rise from 0"),
        ({"labels": torch.zeros(3, 2, dtype=torch.long)}, "labels have shape"),
        ({"logits_to_keep": torch.tensor([999])}, "logits_to_keep does not fit"),
    ],
)
def test_bad_batch(extra, message):
    with pytest.raises(ValueError, match=message):
        vlk.patch(new_model())(**group_batch() | extra)


def test_device_reads_do_not_grow_with_the_frames():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in (
                "item",
                "tolist",
                "cpu",
                "equal",
                "nonzero",
                "__bool__",
                "__index__",
                "__int__",
            )
            return function(*args, **(kwargs or {}))

    def reads(frames):
        batch = padded_batch([prompt(video(frames))], [completions(2, 2)])
        with Reads() as mode:
            model(**batch)
        return mode.count

    model = vlk.patch(new_model())
    assert 0 < reads(4) == reads(60)
