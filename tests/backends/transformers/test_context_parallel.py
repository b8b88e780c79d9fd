"""The patched model on real ranks, bare and under DDP and FSDP2, against the stock model in one process."""

import copy
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlkernels as vlk
from tests.support import models
from tests.support.models import (
    assert_same,
    completions,
    gradients,
    image,
    mixed_groups,
    prompt,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    video,
    weighted_sum,
    with_lora,
)
from tests.support.ranks import recorder, run_ranks
from vlkernels.layout import rules

new_model = partial(models.new_model, device="cpu")
padded_batch = partial(models.padded_batch, device="cpu")

BATCHES = {
    "mixed": mixed_groups,
    "long video": lambda: ([prompt(video(14))], [completions(6, 9, 3)]),
    "one image": lambda: ([prompt(image())], [completions(1)]),
    "text": lambda: ([prompt()], [completions(4, 2)]),
    "fewer tokens than ranks": lambda: ([{"input_ids": torch.tensor([[5]])}], [completions(1)]),
}


def mean_over_ranks(results):
    return {name: torch.stack([result[name] for result in results]).mean(0) for name in results[0]}


def stock_results(model, batch):
    """A parameter that the stock model leaves without a gradient gets zeros from ranks that must stay in step."""
    results = values_and_gradients(model, stock_group_logprobs(model, *BATCHES[batch]()))
    return {name: torch.zeros_like(p) for name, p in model.named_parameters() if p.requires_grad} | results


def bare(rank, moe, batch, options):
    model = vlk.patch(new_model(moe), dist.group.WORLD, **options)
    if options.get("offload"):
        model.gradient_checkpointing_enable()
    return values_and_gradients(model, vlk.completion_logprobs(model, *BATCHES[batch]()))


@pytest.mark.parametrize(
    ("world_size", "moe", "batch", "options"),
    [
        (2, False, "mixed", {"all_to_all": 2}),
        (3, False, "mixed", {"vision_chunk": 30}),
        (4, True, "mixed", {"all_to_all": 2, "offload": True, "activation_budget": "off"}),
        (8, False, "long video", {}),
        (3, True, "one image", {}),
        (2, False, "text", {}),
        (4, False, "fewer tokens than ranks", {}),
    ],
)
def test_logprobs_and_mean_gradients(world_size, moe, batch, options):
    results = run_ranks(world_size, bare, moe, batch, options)
    assert all(torch.equal(result["values"], results[0]["values"]) for result in results)
    actual, expected = mean_over_ranks(results), stock_results(new_model(moe), batch)
    if batch == "fewer tokens than ranks":  # with one key these are zero but for rounding, so they have no scale
        for name in [name for name in expected if ".q_" in name or ".k_" in name]:
            torch.testing.assert_close(actual.pop(name), expected.pop(name), atol=1e-5, rtol=0)
    assert_same(actual, expected)


def stock_calls(model):
    batch = padded_batch(*mixed_groups())
    real = batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~real, -100)
    return [
        values_and_gradients(model, model(**batch).logits[real]),
        values_and_gradients(model, model(**batch, labels=labels, output_router_logits=True).loss),
    ]


def patched_stock_calls(rank):
    return stock_calls(copy.deepcopy(vlk.patch(new_model(moe=True, router_aux_loss_coef=1.0), dist.group.WORLD)))


def test_logits_labels_and_balance_loss():
    by_call = zip(*run_ranks(3, patched_stock_calls), strict=True)
    for results, expected in zip(by_call, stock_calls(new_model(moe=True, router_aux_loss_coef=1.0)), strict=True):
        assert_same(mean_over_ranks(results), expected)


def count_work(rank):
    model = vlk.patch(new_model(), dist.group.WORLD, all_to_all=1)
    text = model.model.language_model
    seen = [record_rows(module) for module in (model.model.visual.patch_embed, text.layers[0], model.lm_head)]
    with torch.no_grad():
        vlk.completion_logprobs(model, [prompt(video(16, 128, 128))], [completions(*[12] * 8)])
    collectives = [call for call in recorder().calls if call.name != "batch"]
    feature_calls = recorder().calls[1:5]
    received = sum(message[2] for call in feature_calls for message in call.messages if message[1] == rank)
    return *map(sum, seen), len(collectives), received


def test_work_is_split_and_done_once():
    patches, tokens, scored, collectives, received = zip(*run_ranks(4, count_work), strict=True)
    assert patches == (2 * 64,) * 4
    assert sum(tokens) == prompt(video(16, 128, 128))["input_ids"].numel() + 96
    assert max(tokens) - min(tokens) <= 1
    assert sum(scored) == 96
    assert max(scored) <= 96 / 4 + 8
    assert collectives == (1,) * 4
    assert 0 < sum(received) < 8 * 16 * 4 * 64, "less than one copy of the features crosses between ranks"


def trainable(lora, moe=False):
    return with_lora(new_model(moe), "all-linear") if lora else new_model(moe)


def shard(model, mesh, fine, **options):
    for name, module in reversed(list(model.named_modules())):
        kinds = ("VisionBlock", "DecoderLayer", *(("Merger", "VisionModel", "TextModel", "Embedding") if fine else ()))
        if (type(module).__name__.endswith(kinds) and "rotary" not in name) or (fine and name.endswith("lm_head")):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def wrapped(rank, wrapper, lora, moe, context, batches):
    rules._HEAD_CHUNK_TOKENS, rules._MLP_TILE_VALUES = 4, 192 * 64
    mesh = init_device_mesh("cpu", (len(batches), context), mesh_dim_names=("data", "context"))
    budget = "auto" if wrapper == "hsdp" else "off"  # which runs the tiles and the model's own checkpoints
    model = vlk.patch(trainable(lora, moe), mesh["context"], vision_chunk=24, activation_budget=budget)
    if lora:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        shard(
            model, mesh if wrapper == "hsdp" else init_device_mesh("cpu", (mesh.size(),)), fine=wrapper == "fine fsdp"
        )
    for _ in range(2):  # the second step is where a wrapper complains about the first
        model.zero_grad()
        logprobs = vlk.completion_logprobs(model, *BATCHES[batches[rank // context]]())
        weighted_sum(logprobs).backward()
    if wrapper == "ddp":
        return logprobs.detach(), gradients(model.module)
    return logprobs.detach(), {name: grad.full_tensor() for name, grad in gradients(model).items()}


@pytest.mark.parametrize(
    ("wrapper", "lora", "moe", "context", "batches"),
    [
        ("ddp", False, False, 2, ["mixed", "text"]),
        ("ddp", True, False, 1, ["long video", "text"]),
        ("fsdp", False, True, 2, ["long video", "one image"]),
        ("fsdp", True, False, 3, ["long video"]),
        ("fine fsdp", False, False, 2, ["text", "long video"]),
        ("fine fsdp", True, False, 1, ["long video", "text"]),
        ("hsdp", False, False, 2, ["long video", "text"]),
    ],
)
def test_gradients_as_the_wrapper_reduces_them(wrapper, lora, moe, context, batches):
    expected = [stock_results(trainable(lora, moe), batch) for batch in batches]
    logprobs = [results.pop("values") for results in expected]
    for rank, (values, grads) in enumerate(
        run_ranks(context * len(batches), wrapped, wrapper, lora, moe, context, batches)
    ):
        assert_same({"values": values, **grads}, {"values": logprobs[rank // context], **mean_over_ranks(expected)})


def frozen_tower_in_mixed_precision(rank):
    model = with_lora(new_model())
    shard(model, init_device_mesh("cpu", (2,)), fine=False, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    vlk.patch(model, vision_chunk=24)
    batch = padded_batch(*BATCHES[["long video", "text"][rank]]())
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = model(**batch, labels=labels).loss
    loss.backward()
    torch.testing.assert_close(loss, with_lora(new_model())(**batch, labels=labels).loss, rtol=1e-2, atol=0)


def test_fsdp_with_a_frozen_tower_and_a_rank_without_frames():
    run_ranks(2, frozen_tower_in_mixed_precision)


def one_rank_needs_the_stock_path(rank):
    model = shard(vlk.patch(new_model(), vision_chunk=24), init_device_mesh("cpu", (2,)), fine=False)
    batch = padded_batch([prompt(video(4 + 4 * rank))], [completions(3, 3 + rank)])
    batch["labels"] = batch["input_ids"]
    if rank:  # a label that is predicted from padding
        batch["attention_mask"][0, -2:] = 0
    with pytest.warns(UserWarning, match="from padding" if rank else "another rank"):
        loss = model(**batch).loss
    loss.backward()
    torch.testing.assert_close(loss, new_model()(**batch).loss)


def test_fsdps_ranks_fall_back_together():
    run_ranks(2, one_rank_needs_the_stock_path)


def pixel_gradient(model, score):
    question = prompt(video(2))
    pixels = question["pixel_values_videos"].requires_grad_()
    score(model.requires_grad_(False), [question], [completions(3, 4)]).sum().backward()
    return {"pixels": torch.zeros_like(pixels) if pixels.grad is None else pixels.grad}


def patched_pixel_gradient(rank):
    return pixel_gradient(vlk.patch(new_model(), dist.group.WORLD), vlk.completion_logprobs)


def test_pixel_gradients_with_fewer_pairs_than_ranks():
    assert_same(
        mean_over_ranks(run_ranks(3, patched_pixel_gradient)), pixel_gradient(new_model(), stock_group_logprobs)
    )


def given_different_batches(rank):
    model = vlk.patch(new_model(), dist.group.WORLD)
    question, group = prompt(video()), completions(4, 3)
    marked = question["pixel_values_videos"].clone()
    marked[37, 5] += 1e-3
    good = {"prompts": [question], "completions": [group]}
    for mistake, message in [
        ({"prompts": [prompt(video(seed=1))]}, "different pixels"),
        ({"prompts": [question | {"pixel_values_videos": marked}]}, "different pixels"),
        ({"prompts": [prompt(video(8))]}, "different grids"),
        ({"completions": [completions(4, 3, seed=1)]}, "different token ids"),
        ({"temperature": 0.5}, "different options"),
        ({"prompts": [question | {"pixel_values_videos": None}]}, "without pixel_values_videos"),
        ({"completions": group}, "list of 1-D"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            vlk.completion_logprobs(model, **good | (mistake if rank == 1 else {}))
    with pytest.raises(ValueError, match=r"different .*arguments"):
        model(**question, output_attentions=rank == 2)
    with pytest.warns(UserWarning, match="output_hidden_states"):
        assert len(model(**question, output_hidden_states=True).hidden_states) == 5
    return vlk.completion_logprobs(model, **good).detach()


def test_every_rank_raises_when_one_has_another_batch():
    expected = stock_group_logprobs(new_model(), [prompt(video())], [completions(4, 3)])
    for logprobs in run_ranks(3, given_different_batches):
        assert_same({"": logprobs}, {"": expected})


def set_up_differently(rank):
    def checkpointing(model, reentrant=False):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def wrap_a_layer(model):
        layers = model.base_model.model.model.language_model.layers
        layers[2] = checkpoint_wrapper(layers[2])

    def accelerate(_):
        Accelerator(mixed_precision="bf16", cpu=True)
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)

    def fsdp(dtype):
        return partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(dtype))

    batch = [prompt(video(2))], [completions(2)]
    for first, second, message in [
        (lambda m: m.bfloat16(), lambda m: m.half(), r"precision \(on this one: weights in torch.b?float16"),
        (id, lambda m: m.lm_head.double(), "precision"),
        (id, lambda m: stack.enter_context(torch.autocast("cpu")), "precision"),
        (id, accelerate, "precision"),
        (fsdp(torch.bfloat16), fsdp(torch.float16), "precision.*FSDP in"),
        (id, checkpointing, "checkpointing"),
        (checkpointing, partial(checkpointing, reentrant=True), "checkpointing"),
        (checkpointing, lambda m: (checkpointing(m), m.eval()), "checkpointing"),
        (id, wrap_a_layer, "checkpointing"),
        (id, lambda m: m.base_model.model.model.visual.requires_grad_(), "trained parameters"),
        (id, lambda m: m.enable_input_require_grads(), "trained parameters"),
        (id, lambda m: stack.enter_context(m.disable_adapter()), "adapters"),
        (id, lambda m: stack.enter_context(torch.no_grad()), "gradient modes"),
    ]:
        model = vlk.patch(with_lora(new_model()), dist.group.WORLD)
        with ExitStack() as stack:
            (first, second)[rank](model)
            with pytest.raises(ValueError, match=f"ranks 0 and 1 were given different .*{message}"):
                vlk.completion_logprobs(model, *batch)
    if rank:
        checkpointing(model)
    with torch.no_grad():  # where it does no harm
        assert_same(
            {"": vlk.completion_logprobs(model, *batch)}, {"": stock_group_logprobs(with_lora(new_model()), *batch)}
        )


def test_every_rank_names_how_the_models_differ():
    run_ranks(2, set_up_differently)


def invalid_in_another_replica(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))
    model = shard(vlk.patch(new_model(), mesh["context"]), init_device_mesh("cpu", (4,)), fine=False)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        vlk.completion_logprobs(model, [prompt()], [[torch.tensor([9999 if rank == 3 else 1])]])


def test_bad_input_reaches_all_of_fsdps_ranks():
    run_ranks(4, invalid_in_another_replica)
