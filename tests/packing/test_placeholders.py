"""Placeholders that are masked, sampled or miscounted."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import assert_same, new_model, values_and_gradients

CONFIG = new_model(device="cpu").config
START, END = CONFIG.vision_start_token_id, CONFIG.vision_end_token_id
IMAGE, VIDEO = CONFIG.image_token_id, CONFIG.video_token_id
SHOT = [START, *[IMAGE] * 4, END]
PAIR = [7, START, *[VIDEO] * 4, END]


def inputs(rows, images=0, videos=0, masks=None):
    """Images of 4 placeholders, and videos of two such pairs. They are white, but for one pixel."""

    def padded(lists):
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True)

    def pixels(count, patches):
        marked = torch.ones(count, patches, 1536)
        marked[range(count), 3, range(count)] = -50
        return marked.flatten(0, 1)

    ids = padded(rows)
    batch = {
        "input_ids": ids,
        "attention_mask": padded(masks or [[1] * len(row) for row in rows]),
        "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO),
    }
    if images:
        batch |= {"pixel_values": pixels(images, 16), "image_grid_thw": torch.tensor([[1, 4, 4]] * images)}
    if videos:
        batch |= {"pixel_values_videos": pixels(videos, 32), "video_grid_thw": torch.tensor([[2, 4, 4]] * videos)}
    return {name: value.to(DEVICE) for name, value in batch.items()}


PIECES = {"text": [5, 6], "image": SHOT, "video": PAIR * 2}
SAMPLED = [[IMAGE], [START, IMAGE], [START, *[IMAGE] * 4], [VIDEO, VIDEO, END], [START, VIDEO], [START], [START, END]]


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.lists(st.tuples(st.sampled_from(list(PIECES)), st.booleans()), max_size=3),
            st.lists(st.sampled_from(SAMPLED), max_size=2),
        ),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["absent", "from ids", "right"]),
)
def test_random_batches_with_masked_clips_and_sampled_placeholders(specs, types):
    """The stock model dies on a sampled one, so it sees another id that has the same embedding."""
    model, twins = new_model(num_hidden_layers=3), {IMAGE: 1, VIDEO: 2}
    embedding = model.get_input_embeddings().requires_grad_(False).weight
    embedding[list(twins.values())] = embedding[list(twins)]
    rows, stock_rows, masks = [], [], []
    for pieces, sampled in specs:
        head = [3, 4, *(token for name, _ in pieces for token in PIECES[name])]
        tail = [token for tokens in sampled for token in (9, *tokens)]
        rows.append(head + tail)
        stock_rows.append(head + [twins.get(token, token) for token in tail])
        masks.append([1, 1, *(int(seen) for name, seen in pieces for _ in PIECES[name]), *[1] * len(tail)])
    counts = [sum(name == kind for pieces, _ in specs for name, _ in pieces) for kind in ("image", "video")]
    stock, batch = inputs(stock_rows, *counts, masks), inputs(rows, *counts, masks)
    real = batch["attention_mask"].bool()
    if types != "from ids":
        batch["mm_token_type_ids"] = None if types == "absent" else stock["mm_token_type_ids"] * real
    expected = values_and_gradients(model, model(**stock).logits[real])
    assert_same(values_and_gradients(model, vlk.patch(model, vision_chunk=32)(**batch).logits[real]), expected)


def test_a_partly_masked_video_takes_the_stock_path():
    model, batch = new_model(), inputs([[3, *PAIR * 2, 4]], videos=1, masks=[[1] * 8 + [0] * 7 + [1]])
    expected = model(**batch).logits
    with pytest.warns(UserWarning, match="hides a part of one video"):
        assert_same({"": vlk.patch(model)(**batch).logits}, {"": expected})


@pytest.mark.parametrize("span", [SHOT, PAIR, [START, IMAGE, END]])
def test_a_whole_span_without_pixels_is_text_only_where_the_policy_sampled_it(span):
    model, completion = vlk.patch(new_model()), [8, *span, 9]
    prompt, whole = inputs([[3, *SHOT]], images=1), inputs([[3, *SHOT, *completion]], images=1)
    whole["mm_token_type_ids"][:, 7:] = 0
    sampled = torch.arange(7 + len(completion)) >= 7
    logprobs = vlk.trajectory_logprobs(model, [whole], [sampled])
    with pytest.raises(ValueError, match=f"trajectory 0 has a whole vision span.*at token {8 + span.index(START)} "):
        vlk.trajectory_logprobs(
            model, [whole], [sampled & ~torch.isin(whole["input_ids"][0].cpu(), torch.tensor(span))]
        )

    # These two calls cannot say who wrote a span. One that is too short for a frame is the policy's.
    def by_completion():
        return vlk.completion_logprobs(model, [prompt], [[torch.tensor(completion)]])[0]

    def by_batch():
        return model(**whole).logits[0, 6:-1].log_softmax(-1)[range(len(completion)), completion]

    for call in (by_completion, by_batch):
        if len(span) == 3:
            torch.testing.assert_close(call(), logprobs[0])
        else:
            with pytest.raises(ValueError, match=r"whole vision span.*trajectory_logprobs"):
                call()


@pytest.mark.parametrize(
    ("rows", "media", "cause"),
    [
        ([[3, *SHOT[:3]]], {"images": 1}, "it was truncated"),
        ([[*SHOT[3:], 3]], {"images": 1}, "it was truncated"),
        ([[3, START, IMAGE, END]], {"images": 1}, "not expanded"),
        ([[3, START, VIDEO, END]], {"videos": 1}, "not expanded"),
        ([[3, START, IMAGE, IMAGE, END]], {"images": 1}, "another frame size"),
        ([[3, 4]], {"images": 1}, "no place for the image"),
        ([[3, *SHOT]], {"images": 3}, "1 of its 3 images; the pixels are for more"),
        ([[3, *PAIR]], {"videos": 1}, "1 of its 2 frame pairs"),
        ([[3, *SHOT]] * 2, {"images": 1}, "every row's pixels"),
        ([[3, *SHOT]], {}, "no image pixels"),
        ([SHOT], {"images": 1}, "mm_token_type_ids is not 1 on 4"),
    ],
)
def test_a_mismatch_is_given_its_true_cause(rows, media, cause):
    batch = inputs(rows, **media)
    if "mm_token_type_ids" in cause:
        batch["mm_token_type_ids"].zero_()
    with pytest.raises(ValueError, match=cause):
        vlk.patch(new_model())(**batch)
