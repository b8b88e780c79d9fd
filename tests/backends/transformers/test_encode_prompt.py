"""`encode_prompt`, and the store in which trainers keep encoded frames."""

import copy
import pickle
from functools import cache

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlkernels as vlk
from tests.support import models
from tests.support.models import assert_same, completions, new_model, prompt, values_and_gradients, video, with_lora
from tests.support.ranks import run_ranks
from tests.support.rollouts import generated_video
from vlkernels.integrations.regroup import EncodedFrames, needs_old_pass

ANSWERS = [completions(3, 5)]


def frozen(model=None, **options):
    model = new_model() if model is None else model
    model.model.visual.requires_grad_(False)
    return vlk.patch(model, **options)


def tower_rows(model):
    return models.record_rows(next(m for name, m in model.named_modules() if name.endswith("visual.patch_embed")))


@cache
def asked():
    return prompt(video(2))


def test_the_result_goes_wherever_a_prompt_goes():
    model, (prompts, groups) = vlk.patch(with_lora(new_model())), models.mixed_groups()

    def results(given):
        mask = torch.arange(given[2]["input_ids"].shape[1]) >= given[2]["input_ids"].shape[1] - 3
        with torch.no_grad(), model.disable_adapter():
            reference = vlk.completion_logprobs(model, given, groups)
        return values_and_gradients(model, vlk.completion_logprobs(model, given, groups)) | {
            "reference": reference,
            "trajectory": vlk.trajectory_logprobs(model, [given[2]], [mask]),
            "sampled": torch.cat(vlk.sample_group(model, given[2], 2, 2, seed=0).logprobs),
            "batch": model(**models.padded_batch(given[:3], groups[:3]), logits_to_keep=2).logits,
        }

    seen = tower_rows(model)
    expected, encoded = results(prompts), [vlk.encode_prompt(model, one) for one in prompts]
    assert encoded[3] is prompts[3] and prompts[0]["pixel_values_videos"].is_floating_point()
    seen.clear()
    assert_same(results(encoded), expected)
    assert not seen
    mixed = vlk.completion_logprobs(model, [encoded[0], prompts[1], encoded[2], *prompts[3:]], groups)
    assert_same({"values": mixed}, {"values": expected["values"]})
    assert sum(seen) == sum(len(prompts[index]["pixel_values_videos"]) for index in (1, 4))


def test_it_survives_what_is_done_to_a_prompt():
    model, given = frozen(), vlk.video_prompt(models.processor(), "What?", generated_video(2))
    with torch.inference_mode():
        encoded = vlk.encode_prompt(model, given)
    assert type(encoded) is type(given) and given["pixel_values_videos"].numel()
    expected = vlk.completion_logprobs(model, [given], ANSWERS)
    for kept in (
        pickle.loads(pickle.dumps(encoded)),
        copy.deepcopy(encoded).to("cpu"),
        vlk.encode_prompt(model, encoded),
    ):
        torch.testing.assert_close(logprobs := vlk.completion_logprobs(model, [kept], ANSWERS), expected)
        logprobs.sum().backward()


def test_a_trained_tower_or_none_leaves_the_prompt_as_it_is():
    with torch.no_grad():
        assert vlk.encode_prompt(vlk.patch(new_model()), asked()) is asked()
    text = {"input_ids": torch.tensor([[1, 2]])}
    assert vlk.encode_prompt(vlk.patch(models.new_text_model()), text) is text
    with pytest.raises(TypeError, match="once for each prompt"):
        vlk.encode_prompt(frozen(), [asked()])


def test_another_tower_is_refused_and_an_equal_one_is_not():
    model = frozen()
    encoded, tower = vlk.encode_prompt(model, asked()), model.model.visual

    def refused(match, other=model):
        with pytest.raises(ValueError, match=match), torch.no_grad():
            other(**encoded)

    refused("another model", copy.deepcopy(model))
    refused("has no pixels", new_model())
    with pytest.raises(ValueError, match="has no pixels"):
        model.generate(**encoded, max_new_tokens=1)
    before = copy.deepcopy(model.state_dict())
    tower.blocks[-1].mlp.linear_fc2.weight.data[3, 5] += 1e-6
    refused("have changed")
    model.load_state_dict(before, assign=True)
    model.model.visual.requires_grad_(False)
    tower.register_buffer("made_by_a_first_call", torch.ones(2), persistent=False)
    model(**encoded)
    tower.merger.linear_fc2.bias.requires_grad_()
    refused("trained now")


def test_an_adapter_on_the_tower_counts():
    model = vlk.patch(with_lora(new_model(), r".*visual.*qkv"))
    with model.disable_adapter():
        encoded = vlk.encode_prompt(model, asked())
        vlk.completion_logprobs(model, [encoded], ANSWERS)
    with pytest.raises(ValueError, match="have changed"):
        vlk.completion_logprobs(model.requires_grad_(False), [encoded], ANSWERS)


def test_the_store_runs_each_clip_once_within_its_bound(monkeypatch):
    model, reference, prompts = frozen(), frozen(), [asked(), prompt(video(2, seed=1))]
    expected, seen, frames = vlk.completion_logprobs(model, prompts, ANSWERS * 2), tower_rows(model), EncodedFrames()
    seen_by_reference, clip = tower_rows(reference), len(asked()["pixel_values_videos"])

    def run(store, policy=model):
        with store.serving(model, reference):
            return vlk.completion_logprobs(policy, copy.deepcopy(prompts), ANSWERS * 2)

    for policy in (model, reference, model):
        torch.testing.assert_close(run(frames, policy), expected)
    assert sum(seen) == 2 * clip and not seen_by_reference

    monkeypatch.setenv("VLKERNELS_ENCODED_GIB", f"{frames.bytes * 0.75 / 2**30:.12f}")
    small = EncodedFrames()
    for _ in range(2):
        torch.testing.assert_close(run(small), expected)
    assert sum(seen) == 5 * clip and small.bytes == frames.bytes // 2

    model.model.visual.merger.linear_fc2.weight.data.mul_(2)
    torch.testing.assert_close(run(frames), vlk.completion_logprobs(model, prompts, ANSWERS * 2))
    frames.clear()
    model.model.visual.requires_grad_()
    run(frames, reference)
    assert frames.bytes == 0


def test_the_old_pass_is_needed_unless_the_update_repeats_it():
    model = with_lora(new_model())
    assert not needs_old_pass(model, 1)
    assert needs_old_pass(model, 2) and needs_old_pass(model, 1, read_early=True)
    assert needs_old_pass(with_lora(new_model(), lora_dropout=0.1), 1)
    assert needs_old_pass(models.new_text_model(attention_dropout=0.1), 1)


def _on_ranks(rank):
    """Both ranks' worst relative error, and how many features each kept, in one start of the ranks."""
    mesh, (prompts, groups), found = init_device_mesh("cpu", (2,)), models.mixed_groups(), {}
    for setup in ("ddp", "fsdp", "fsdp root", "fsdp base", "fsdp without cp"):
        model = lm = frozen(new_model(device="cpu"), cp_group=None if setup == "fsdp without cp" else mesh)
        if setup == "ddp":
            model = DistributedDataParallel(model)
        else:
            units = {"fsdp root": [], "fsdp base": [lm.model]}.get(setup, [*lm.model.visual.blocks])
            policy = MixedPrecisionPolicy(torch.float64 if setup == "fsdp root" else None)
            for unit in (*units, lm):
                fully_shard(unit, mesh=mesh, mp_policy=policy)
        mine = slice(3 * rank, 3 + rank) if setup == "fsdp without cp" else slice(3)  # rank 1 then has only text
        given, answers = prompts[mine] * (3 // len(prompts[mine])), groups[mine] * (3 // len(prompts[mine]))
        seen = tower_rows(model)
        encoded, frames = [vlk.encode_prompt(model, one) for one in given], EncodedFrames()
        with frames.serving(model):
            expected = vlk.completion_logprobs(model, given, answers)
            expected.sum().backward()
            seen.clear()
            for one in (given, encoded):
                torch.testing.assert_close(logprobs := vlk.completion_logprobs(model, one, answers), expected)
                logprobs.sum().backward()
        model(**encoded[0], logits_to_keep=1).logits.sum().backward()
        assert not seen
        if setup != "fsdp without cp":
            found[setup] = len(encoded[0]["pixel_values_videos"].clips[0].levels[0])
        weight = lm.model.visual.merger.linear_fc2.weight
        if rank == 0:
            getattr(weight, "_local_tensor", weight).data.add_(1)
        with pytest.raises(ValueError, match="have changed"):
            vlk.completion_logprobs(model, encoded, answers)
    return found


@pytest.mark.slow
def test_each_rank_keeps_its_part_under_ddp_and_fsdp2():
    first, second = run_ranks(2, _on_ranks)
    features = len(models.mixed_groups()[0][0]["pixel_values_videos"]) // 4
    assert all(0 < first[setup] < features and first[setup] + second[setup] == features for setup in first)
