"""`completion_logprobs` against the unpatched model, one sample at a time."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PromptTuningConfig, get_peft_model
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_bfloat16_within_twice_stocks_error,
    assert_same,
    completions,
    image,
    mixed_groups,
    new_model,
    new_recurrent_model,
    padded_batch,
    prompt,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    video,
    with_lora,
)
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.layout import rules


def assert_matches_stock(model, prompts, groups, temperature=1.0, **options):
    expected = values_and_gradients(model, stock_group_logprobs(model, prompts, groups, temperature))
    logprobs = vlk.completion_logprobs(vlk.patch(model, **options), prompts, groups, temperature)
    assert logprobs.dtype == torch.float32
    assert_same(values_and_gradients(model, logprobs), expected)


@pytest.mark.parametrize("moe", [False, True])
@pytest.mark.parametrize("vision_chunk", [None, 50, 1])
def test_full_tuning(moe, vision_chunk):
    assert_matches_stock(new_model(moe), *mixed_groups(), temperature=0.7, vision_chunk=vision_chunk)


@pytest.mark.parametrize(("reentrant", "budget"), [(False, "off"), (True, "off"), (True, "auto")])
@pytest.mark.parametrize("targets", [r".*language_model.*_proj", "all-linear", ["proj", "lm_head", "embed_tokens"]])
def test_lora_with_checkpointing(targets, reentrant, budget):
    model = with_lora(new_model(), targets)
    # Before checkpointing is on: in its reentrant form the stock model loses the tower's gradients.
    expected = values_and_gradients(model, stock_group_logprobs(model, *mixed_groups()))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    vlk.patch(model, vision_chunk=50, offload=True, activation_budget=budget)
    assert_same(values_and_gradients(model, vlk.completion_logprobs(model, *mixed_groups())), expected)


def test_on_the_triton_kernels():
    model = new_model(num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1)
    assert_matches_stock(model, [prompt(video(2))], [completions(3, 5)], backend="triton")


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.lists(
                st.tuples(st.sampled_from([0, 2, 3, 6]), st.sampled_from([64, 96]), st.integers(0, 1)), max_size=2
            ),
            st.sampled_from(["Why?", "Why not?"]),
            st.lists(st.integers(1, 6), min_size=1, max_size=3),
        ),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 120),
)
def test_random_batches(specs, vision_chunk):
    prompts = [
        prompt(
            *(video(frames, 64, width, seed) if frames else image(64, width, seed) for frames, width, seed in media),
            text=text,
        )
        for media, text, _ in specs
    ]
    groups = [completions(*lengths) for *_, lengths in specs]
    assert_matches_stock(new_model(), prompts, groups, vision_chunk=vision_chunk)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_within_twice_stocks_error(autocast):
    prompts, groups = [prompt(video(12))], [completions(*[12] * 8)]
    assert_bfloat16_within_twice_stocks_error(new_model(), prompts, groups, autocast, vision_chunk=48)


def test_each_piece_of_work_is_done_once():
    model = vlk.patch(new_model(), vision_chunk=50)
    patches, tokens, scored = map(
        record_rows, (model.model.visual.blocks[0], model.model.language_model.layers[0], model.lm_head)
    )
    first, again, other_question = prompt(video()), prompt(video()), prompt(video(), text="Who is there?")
    groups = [completions(5, 6), completions(7, seed=1), completions(4, seed=2)]
    with torch.no_grad():
        vlk.completion_logprobs(model, [first, again, other_question], groups)
    assert patches == [48, 24]
    common = int((first["input_ids"] == other_question["input_ids"]).cumprod(1).sum())
    assert tokens == [2 * first["input_ids"].numel() - common + 22]
    assert scored == [22]


def test_one_differing_pixel_makes_another_video():
    changed = prompt(video())
    changed["pixel_values_videos"][37, 5] += 30
    assert_matches_stock(new_model(), [prompt(video()), changed], [completions(4)] * 2)


def test_changing_a_completion_leaves_its_siblings_bit_identical():
    model, prompts, group = vlk.patch(new_model()), [prompt(video())], completions(6, 6, 6)
    before = vlk.completion_logprobs(model, prompts, [group])
    after = vlk.completion_logprobs(model, prompts, [[group[0], (group[1] + 1) % 256, group[2]]])
    assert torch.equal(before[[0, 2]], after[[0, 2]])
    assert (before[1] != after[1]).all()


def test_a_sampled_placeholder_is_plain_text():
    """The stock model dies on one, so the reference sees another id that has the same embedding and head row."""
    model, prompts = new_model(), [prompt(video())]
    marks = [model.config.vision_start_token_id, model.config.video_token_id, model.config.image_token_id]
    with torch.no_grad():
        for table in (model.get_input_embeddings().weight, model.lm_head.weight):
            table[[1, 2, 3]] = table[marks]
        expected = stock_group_logprobs(model, prompts, [[torch.tensor([9, 1, 2, 2, 3, 8])]])
        sampled = torch.tensor([9, marks[0], marks[1], marks[1], marks[2], 8])
        assert_same({"": vlk.completion_logprobs(vlk.patch(model), prompts, [[sampled]])}, {"": expected})


def test_chunked_head_with_entropy(monkeypatch):
    monkeypatch.setattr(rules, "_HEAD_CHUNK_TOKENS", 4)
    model, question, (completion,) = new_model(), prompt(video()), completions(10)
    inputs = {name: value.to(DEVICE) for name, value in sample_inputs(question, completion).items()}
    policy = torch.distributions.Categorical(logits=model(**inputs).logits[:, -11:-1] / 1.3)
    expected = values_and_gradients(model, torch.stack([policy.log_prob(completion.to(DEVICE)), policy.entropy()]))
    scored = record_rows(vlk.patch(model).lm_head)
    actual = vlk.completion_logprobs(model, [question], [[completion]], 1.3, return_entropy=True)
    assert_same(values_and_gradients(model, torch.stack(actual)), expected)
    assert sorted(scored) == [3, 3, 3, 3, 4, 4], "three chunks, each run again in backward"


def test_balance_loss_weighs_a_prompt_by_its_completions():
    model, (prompts, groups) = new_model(moe=True), mixed_groups()
    expected = values_and_gradients(model, model(**padded_batch(prompts, groups), output_router_logits=True).aux_loss)
    _, aux_loss = vlk.completion_logprobs(vlk.patch(model), prompts, groups, return_aux_loss=True)
    assert_same(values_and_gradients(model, aux_loss), expected)


def test_empty_completions_and_groups():
    model, prompts, (completion,) = vlk.patch(new_model()), [prompt(video(seed=1)), prompt(video())], completions(3)
    patches = record_rows(model.model.visual.blocks[0])
    logprobs = vlk.completion_logprobs(model, prompts, [[], [completion[:0], completion.tolist()]])
    assert patches == [72]
    assert logprobs[0].tolist() == [0, 0, 0]
    torch.testing.assert_close(logprobs[1:], vlk.completion_logprobs(model, prompts[1:], [[completion]]))
    assert (
        vlk.completion_logprobs(model, prompts, [[], []]).shape
        == vlk.completion_logprobs(model, [], []).shape
        == (0, 0)
    )


def test_left_padded_prompt():
    model, plain, group = vlk.patch(new_model()), prompt(video()), [completions(4)]
    keys = ("input_ids", "attention_mask", "mm_token_type_ids")
    padded = plain | {key: torch.nn.functional.pad(plain[key], (5, 0)) for key in keys}
    assert torch.equal(vlk.completion_logprobs(model, [padded], group), vlk.completion_logprobs(model, [plain], group))


def test_pixels_get_their_own_gradients():
    model, groups = new_model().requires_grad_(False), [completions(3), completions(4, seed=1)]

    def pixel_gradients(score):
        prompts = [prompt(video()) for _ in groups]
        pixels = [p["pixel_values_videos"].requires_grad_() for p in prompts]
        return dict(enumerate(torch.autograd.grad(score(model, prompts, groups).sum(), pixels)))

    expected = pixel_gradients(stock_group_logprobs)
    vlk.patch(model, vision_chunk=24)
    assert_same(pixel_gradients(vlk.completion_logprobs), expected)


def test_recomputed_chunks_repeat_their_dropout():
    model = vlk.patch(with_lora(new_model(), "all-linear", lora_dropout=0.3), vision_chunk=24).train()
    masks = []
    dropout = model.base_model.model.model.visual.blocks[1].mlp.linear_fc1.lora_dropout["default"]
    dropout.register_forward_hook(lambda _, __, output: masks.append(output == 0))
    vlk.completion_logprobs(model, [prompt(video())], [completions(3)]).sum().backward()
    assert len(masks) == 6
    assert not torch.equal(masks[0], masks[1])
    assert all(map(torch.equal, masks[:3], masks[:2:-1]))


def test_pixels_changed_before_backward_are_refused():
    model, question = vlk.patch(new_model(), vision_chunk=24), prompt(video())
    logprobs = vlk.completion_logprobs(model, [question], [completions(3)])
    question["pixel_values_videos"].zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        logprobs.sum().backward()


@pytest.mark.parametrize("make", [new_model, new_recurrent_model])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_unpatching_before_a_checkpointed_backward_gives_no_wrong_gradient(make, reentrant, is_wrapped):
    model = vlk.patch(make(), activation_budget="off", tile_mlp=False)
    decoder = model.model.language_model
    if not is_wrapped:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        kind = wrappers.CheckpointImpl.REENTRANT if reentrant else wrappers.CheckpointImpl.NO_REENTRANT
        wrap = partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
        wrappers.apply_activation_checkpointing(decoder, wrap, lambda module: type(module).__name__.endswith("Layer"))
    logprobs = vlk.completion_logprobs(model, [prompt()], [completions(3, 3)])
    vlk.unpatch(model)
    with pytest.raises((RuntimeError, TypeError, AttributeError), match=r"MaskOfAPatchedModel|unpatch|forward"):
        logprobs.sum().backward()
    assert not [name for name, weight in model.named_parameters() if "layers" in name and weight.grad is not None]


def _cut(question, length):
    return question | {key: question[key][:, :length] for key in ("input_ids", "attention_mask", "mm_token_type_ids")}


def _without(question, *keys):
    return {key: value for key, value in question.items() if key not in keys}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: _cut(p, 31), r"prompt 0 has \d+ video placeholders, but its grid \(3, 4, 6\) gives 18; .*truncated"),
        (lambda p: p | {"video_grid_thw": torch.tensor([[2, 6, 6]])}, "one run per frame pair"),
        (lambda p: p | {"video_grid_thw": torch.tensor([[3, 3, 8]])}, "multiples of 2"),
        (lambda p: p | {"video_grid_thw": torch.tensor([[10**6, 4, 6]])}, "limit of 100,000"),
        (lambda p: p | {"pixel_values_videos": p["pixel_values_videos"][:70]}, r"\(70, 1536\).*\(72, 1536\)"),
        (lambda p: p | {"attention_mask": p["attention_mask"][:, 1:]}, "attention_mask has shape"),
        (lambda p: p | {"mm_token_type_ids": p["mm_token_type_ids"].roll(1)}, "mm_token_type_ids marks 3 tokens"),
        (lambda p: _without(p, "video_grid_thw"), "without video_grid_thw"),
        (lambda p: _without(p, "video_grid_thw", "pixel_values_videos"), "no video pixels"),
        (lambda p: _cut(prompt(), 0), "0 sequences"),
        (lambda p: padded_batch([p], [completions(1, 1)]), "2 sequences"),
    ],
)
def test_bad_prompt_is_refused_before_any_work(change, message):
    model = vlk.patch(new_model())
    calls = record_rows(model.model.visual.patch_embed)
    with pytest.raises(ValueError, match=message):
        vlk.completion_logprobs(model, [change(prompt(video()))], [completions(2)])
    assert calls == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"completions": [completions(2)] * 2}, ValueError, "1 prompts but 2"),
        ({"completions": completions(2)}, TypeError, "list of 1-D"),
        ({"completions": [[torch.ones(2)]]}, TypeError, "float32"),
        ({"completions": [[torch.tensor([4, -100])]]}, ValueError, "completion 0 of prompt 0.*-100"),
        ({"prompts": {"input_ids": [[1]]}}, TypeError, "brackets"),
        ({"completions": [[torch.tensor(1).expand(10**10)]]}, ValueError, "limit of 16,777,216"),
        ({"temperature": 0}, ValueError, "positive"),
        ({"return_aux_loss": True}, ValueError, "dense"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        vlk.completion_logprobs(
            vlk.patch(new_model()), **{"prompts": [prompt()], "completions": [completions(2)]} | arguments
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (new_model, r"vlkernels.patch\(model\)"),
        (lambda: vlk.patch(new_model(attention_dropout=0.1)), "attention dropout"),
        (
            lambda: vlk.patch(with_lora(new_model(), task_type="CAUSAL_LM", alora_invocation_tokens=[5])),
            "activated LoRA",
        ),
        (
            lambda: get_peft_model(
                vlk.patch(new_model()),
                PromptTuningConfig(
                    task_type="CAUSAL_LM", num_virtual_tokens=2, token_dim=64, num_layers=4, num_attention_heads=4
                ),
            ),
            "prompt learning",
        ),
    ],
)
def test_models_that_cannot_be_served(build, message):
    with pytest.raises(ValueError, match=message):
        vlk.completion_logprobs(build(), [prompt()], [completions(2)])
