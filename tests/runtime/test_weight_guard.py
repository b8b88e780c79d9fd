"""Backward refuses weights that have changed since forward, whatever the activation budget keeps."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import vlkernels as vlk
from instruments.generic_models import generic_model, generic_prompt
from tests.support import models
from tests.support.attention import DEVICE
from tests.support.models import assert_same, new_model, new_text_model, values_and_gradients, with_lora
from tests.support.ranks import run_ranks
from tests.support.rollouts import generated_video
from vlkernels.runtime.weight_guard import guard_weights

REFUSAL = "between forward and backward"


def text_batch():
    return [{"input_ids": models.completions(20)[0][None]}], [models.completions(3, 4)]


def step(model):
    with torch.no_grad():
        next(p for p in model.parameters() if p.requires_grad).add_(1)


def named(model, suffix):
    return next(p for name, p in model.named_parameters() if name.endswith(suffix))


CHANGES = {
    "merge": lambda model: model.merge_adapter(),
    "step": step,
    "assign": lambda model: model.load_state_dict(model.state_dict(), assign=True),
    "one value through data": lambda model: named(model, "up_proj.base_layer.weight").data[3, 5].add_(1e-3),
    "head through data": lambda model: named(model, "lm_head.weight").data.mul_(2),
}


@pytest.mark.parametrize("budget", [None, "off"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_refused_under_any_budget(change, budget):
    model = vlk.patch(with_lora(new_text_model(), "all-linear"), activation_budget=budget)
    with torch.autocast(DEVICE, torch.bfloat16):
        logprobs = vlk.completion_logprobs(model, *text_batch())
    CHANGES[change](model)
    with pytest.raises(RuntimeError, match=REFUSAL):
        logprobs.sum().backward()
    assert not models.gradients(model)


CALLS = {
    "loss": lambda model, batch: model(**batch, labels=batch["input_ids"]).loss,
    "logits edited in place": lambda model, batch: model(**batch).logits.div_(2),
    "base model": lambda model, batch: model.model(**batch).last_hidden_state,
    "tower": lambda model, batch: model.model.visual(batch["pixel_values_videos"], batch["video_grid_thw"])[1],
}


@pytest.mark.parametrize("call", CALLS)
def test_every_entry_is_guarded(call):
    model = vlk.patch(new_model(), vision_chunk=16)
    result = CALLS[call](model, models.padded_batch([models.prompt(models.video(4, 64, 64))], [models.completions(2)]))
    model.model.visual.merger.linear_fc2.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match=rf"Linear\.weight was modified {REFUSAL}"):
        result.sum().backward()


@pytest.mark.parametrize("suffix", ["layers.0.mlp.up_proj.weight", "lm_head.weight", "patch_embedding.weight"])
def test_a_generic_model_is_guarded(suffix):
    model = vlk.patch(generic_model("smolvlm"))
    logprobs = vlk.completion_logprobs(model, [generic_prompt("smolvlm")], [[torch.arange(3, 6)]])
    named(model, suffix).data.mul_(2)
    with pytest.raises(RuntimeError, match=REFUSAL):
        logprobs.sum().backward()


@pytest.mark.parametrize("as_frames", [False, True])
def test_pixels_written_through_numpy_are_refused(as_frames):
    given = (
        vlk.video_prompt(models.processor(), "?", generated_video(4)) if as_frames else models.prompt(models.video())
    )
    logprobs = vlk.completion_logprobs(vlk.patch(new_model(), vision_chunk=1), [given], [models.completions(3)])
    given["pixel_values_videos"].numpy()[-1] //= 2
    with pytest.raises(RuntimeError, match="pixels were changed in place"):
        logprobs.sum().backward()


def test_weights_that_are_put_back_and_a_frozen_tower_may_change():
    model, batch = vlk.patch(with_lora(new_model())), ([models.prompt(models.video(2))], [models.completions(3)])
    expected = values_and_gradients(model, vlk.completion_logprobs(model, *batch))
    logprobs, weight = vlk.completion_logprobs(model, *batch), named(model, "lm_head.weight")
    weight.data.mul_(2).div_(2)
    model.base_model.model.model.visual.to("meta")
    assert_same(values_and_gradients(model, logprobs), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("part", [slice(0, 8), slice(1, 4), slice(2, 8), slice(0, 8, 2)])
def test_a_weight_of_any_size_and_place_in_a_flat_buffer(part, dtype):
    module = torch.nn.ParameterList([torch.randn(8, dtype=dtype)[part], torch.empty(0)])
    output = 2 * module[0]
    guard_weights([module], [output])
    output.sum().backward(retain_graph=True)
    module[0].data[-1] += 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        output.sum().backward()


def _under_fsdp(rank):
    mesh = init_device_mesh("cpu", (2,))
    for reshard in (True, False):
        model = vlk.patch(new_text_model(device="cpu", tie_word_embeddings=True))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
        shard = model.lm_head.weight._local_tensor
        first, second = (vlk.completion_logprobs(model, *text_batch()) for _ in range(2))
        (first + second).sum().backward()
        logprobs = vlk.completion_logprobs(model, *text_batch())
        shard.data.add_(1)
        with pytest.raises(RuntimeError, match=REFUSAL):
            logprobs.sum().backward()


@pytest.mark.slow
def test_fsdp2_may_gather_and_free_weights_but_not_change_its_shards():
    run_ranks(2, _under_fsdp)
