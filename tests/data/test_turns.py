"""`append_turn` against the processor on the whole conversation."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import vlkernels as vlk
from tests.support.processors import PROCESSORS, text_tokenizer
from vlkernels.models.small import small_model, small_processor
from vlkernels.packing.frames import Frames

RANDOM = np.random.default_rng(0)
CLIP, LATER_CLIP = (RANDOM.integers(256, size=(frames, 64, 64, 3), dtype=np.uint8) for frames in (4, 2))
FIRST, SECOND = (Image.fromarray(frame) for frame in CLIP[:2])


def user(text, **media):
    parts = [{"type": kind, kind: source} for kind, source in media.items()]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def played(processor, first, *later):
    """An episode whose replies are all cut off, and the same as one conversation."""
    reply = getattr(processor, "tokenizer", processor).encode("Hm", add_special_tokens=False)
    episode, mask, messages = vlk.chat_prompt(processor, [first]), None, [first]
    for turn in later:
        episode, mask = vlk.append_turn(processor, episode, mask, reply, [turn])
        messages += [assistant("Hm"), turn]
    assert episode["input_ids"][0][mask].tolist() == reply * len(later)
    return episode, mask, vlk.chat_prompt(processor, messages)


def tuned_case():
    processor = small_processor()
    turns = user("What?", video=CLIP), user("Look.", image=FIRST), user("And here.", video=LATER_CLIP, image=SECOND)
    return processor, small_model(processor, 64), turns


def generic_case():
    torch.manual_seed(0)
    processor, sizes = PROCESSORS["smolvlm"](), {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = sizes | {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 272, "initializer_range": 0.1}
    tower = sizes | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    ids = {"image_token_id": processor.image_token_id, "pad_token_id": 257}
    config = transformers.SmolVLMConfig(text_config=text, vision_config=tower, **ids)
    turns = user("What?", image=FIRST), user("Look.", image=SECOND), user("So?")
    return processor, transformers.SmolVLMForConditionalGeneration(config), turns


@pytest.mark.parametrize("case", [tuned_case, generic_case])
def test_logprobs_and_gradients_are_the_stock_models_on_the_whole_conversation(case):
    processor, stock, turns = case()
    episode, mask, whole = played(processor, *turns)
    episode, mask = vlk.append_turn(processor, episode, mask, last := torch.tensor([7, 8, 9]))
    ids = torch.cat([whole["input_ids"], last[None]], 1)
    assert torch.equal(episode["input_ids"], ids)

    ours = vlk.patch(deepcopy(stock))
    types = {name: torch.nn.functional.pad(whole[name], (0, 3)) for name in whole.keys() & {"mm_token_type_ids"}}
    logits = stock(**{**whole, **types, "input_ids": ids, "attention_mask": None}).logits
    wanted = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[mask[1:], 0]
    got = vlk.trajectory_logprobs(ours, [episode], [mask])[0]
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    for logprobs in (got, wanted):
        logprobs.sum().backward()
    for (name, mine), theirs in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (mine.grad - theirs.grad).abs().max() <= 1e-4 * theirs.grad.abs().max().clamp(min=1e-2), name


@pytest.mark.parametrize("name", sorted(PROCESSORS.keys() - {"llava_onevision"}))  # which tiles a lone image only
def test_any_processors_pixels_are_joined_as_it_joins_them(name):
    processor = PROCESSORS[name]()
    episode, _, whole = played(processor, user("What?", image=FIRST), user("And?", image=SECOND), user("So?"))
    assert episode.keys() == whole.keys()
    for key in episode.keys() - {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}:
        if isinstance(whole[key], Frames):  # an episode lists each clip's own
            assert [clip.tolist() for clip in episode[key]] == [clip.tolist() for clip in whole[key].clips()]
        else:
            assert torch.equal(episode[key], whole[key]), key
    texts = ("".join(processor.decode(one["input_ids"][0]).split()) for one in (episode, whole))
    assert next(texts) == next(texts)


def test_sampled_ids_stay_and_a_stop_token_is_not_repeated():
    processor = small_processor()
    encode, prompt = processor.tokenizer.encode, vlk.chat_prompt(processor, [user("What?", video=CLIP)])
    reply = [*encode(" "), *encode("seconds"), *encode("<|im_end|>")]  # the tokenizer would make one token of those
    episode, mask = vlk.append_turn(processor, prompt, None, reply, [user("More.", video=LATER_CLIP)])
    length = prompt["input_ids"].shape[1]
    assert episode["input_ids"][0, length : length + len(reply)].tolist() == reply
    assert mask.nonzero()[:, 0].tolist() == list(range(length, length + len(reply)))
    assert processor.decode(episode["input_ids"][0, length + len(reply) :]).startswith("\n<|im_start|>user")
    assert episode["pixel_values_videos"][0].data_ptr() == prompt["pixel_values_videos"].data_ptr()


def test_a_tokenizer():
    episode, _, whole = played(text_tokenizer(), user("What?"), user("And?"))
    assert torch.equal(episode["input_ids"], whole["input_ids"])


def test_bad_arguments():
    processor = small_processor()
    prompt = vlk.chat_prompt(processor, [user("What?")])
    for arguments, message in (
        (("What?", None, [1]), "prompt must be a processor's output"),
        (({"input_ids": torch.ones(2, 3)}, None, [1]), r"must be \[1, tokens\]"),
        (({**prompt, "position_ids": prompt["input_ids"]}, None, [1]), "has position_ids"),
        ((prompt, torch.zeros(3), [1]), r"loss_mask has shape \(3,\)"),
        ((prompt, None, [[1]]), "reply must be the 1-D token ids"),
        ((prompt, None, "Hm"), "reply must be the 1-D token ids"),
        ((prompt, None, [1], user("And?")), "messages must be a list"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            vlk.append_turn(processor, *arguments)


@pytest.mark.parametrize("has_media", [True, False])
def test_a_placeholder_that_a_generic_policy_sampled_is_text_in_its_next_turn(has_media):
    processor, model, (first, later, *_) = generic_case()
    episode, mask = vlk.chat_prompt(processor, [first if has_media else user("What?")]), None
    episode, mask = vlk.append_turn(processor, episode, mask, [40, processor.image_token_id, 41], [later])
    episode, mask = vlk.append_turn(processor, episode, mask, [42], [user("Go on.")])
    group = vlk.sample_group(vlk.patch(model.eval()), episode, 1, 3, stop_tokens=[], seed=0)
    episode, mask = vlk.append_turn(processor, episode, mask, group.tokens[0])
    logprobs = vlk.trajectory_logprobs(model, [episode], [mask])
    torch.testing.assert_close(logprobs[0, -3:], group.logprobs[0], atol=1e-4, rtol=0)
