"""Megatron-Bridge's real Qwen3-VL from a patched provider, against unpatched Transformers; and verl's entry point."""

import os
import re
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import transformers
from megatron.bridge import AutoBridge
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import (
    _allreduce_non_tensor_model_parallel_grads,
    finalize_model_grads,
)
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection

from instruments.hosts.engine_stand_ins import install_apex
from tests.integrations.trainers.comparing import assert_small, by_checkpoint_name, differences, stock_model
from tests.support.processes import ROOT
from tests.support.ranks import run_ranks
from vlkernels.backends.megatron.api import encode_prompt
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.integrations.megatron import CoreAttention, completion_logprobs, patch_provider, trajectory_logprobs

PAIR_PATCHES, LENGTH = 24, 64


def samples_for(config, pairs):
    """Two samples of one video."""
    generator = torch.Generator().manual_seed(0)
    frame = [config.vision_start_token_id, *[config.video_token_id] * (PAIR_PATCHES // 4), config.vision_end_token_id]
    prompt = torch.tensor([token for pair in range(pairs) for token in (pair, *frame)])
    tails = torch.randint(256, (2, LENGTH - len(prompt)), generator=generator)
    pixels = torch.randn(pairs * PAIR_PATCHES, 1536, generator=generator)
    return {
        "input_ids": torch.cat([prompt.expand(2, -1), tails], 1),
        "pixel_values_videos": pixels.repeat(2, 1),
        "video_grid_thw": torch.tensor([[pairs, 4, 6]] * 2),
    }


def provider_for(bridge, tp=1, cp=1, **changes):
    provider = bridge.to_megatron_provider(load_weights=False)
    options = {
        "tensor_model_parallel_size": tp,
        "context_parallel_size": cp,
        "sequence_parallel": tp > 1,
        "expert_tensor_parallel_size": 1,
        "use_cpu_initialization": True,
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
        "moe_aux_loss_coeff": 0.0,
    }
    options |= {name: False for name in vars(provider) if name.startswith("freeze_")} | changes
    fusions = [name for name in vars(provider) if name.endswith("_fusion")]
    provider.apply_overrides_and_finalize(dtype=torch.float32, overrides=options | dict.fromkeys(fusions, False))
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    return provider


def reduced_gradients(bridge, model):
    expert_replicas = parallel_state.get_expert_data_parallel_group()
    model.ddp_config = DistributedDataParallelConfig()
    _allreduce_non_tensor_model_parallel_grads([model], model.config, parallel_state.get_tensor_model_parallel_group())
    for name, parameter in model.named_parameters():  # so that Bridge exports the gradients under Transformers' names
        group = expert_replicas if "experts" in name else parallel_state.get_context_parallel_group()
        dist.all_reduce(parameter.grad, group=group)
        parameter.data = parameter.grad
    return dict(tuple(pair)[:2] for pair in bridge.export_hf_weights([model], show_progress=False))


def against_transformers(rank, folder, tp, cp, pairs, packed):
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, expert_tensor_parallel_size=1)
    bridge = AutoBridge.from_hf_pretrained(folder)
    model = patch_provider(provider_for(bridge, tp, cp), vision_chunk=2 * PAIR_PATCHES).provide(True, True)
    bridge.load_hf_weights([model])
    calls = []
    model.vision_model.patch_embed.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))

    stock = stock_model(folder)
    batch = samples_for(stock.config, pairs)
    ids = batch["input_ids"]
    logits = stock(**batch, mm_token_type_ids=2 * (ids == stock.config.video_token_id)).logits
    targets = ids.roll(-1, 1)
    wanted = logits.log_softmax(-1).gather(2, targets[..., None])[..., 0]
    wanted.mean().backward()

    pieces = torch.arange(LENGTH).chunk(2 * cp)
    mine = torch.cat([pieces[rank // tp], pieces[-1 - rank // tp]])
    if packed:
        offsets = torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32)
        batch["packed_seq_params"] = PackedSeqParams("thd", *[offsets] * 4, LENGTH, LENGTH)
    logits = model(**batch).view(2, len(mine), -1)
    got = -tensor_parallel.vocab_parallel_cross_entropy(logits.clone(), targets[:, mine])
    encoded = list(calls)
    (got.sum() / wanted.numel()).backward()

    errors = differences(reduced_gradients(bridge, model), by_checkpoint_name(stock))
    errors["log-probs"] = (got - wanted[:, mine]).abs().max().item()
    return errors, encoded


@pytest.mark.parametrize(
    ("model", "tp", "cp", "pairs", "packed", "calls"),
    [
        ("dense", 1, 1, 5, False, [[48, 48, 24]]),
        ("dense", 2, 2, 5, True, [[48, 24], [48, 24], [48], [48]]),
        ("moe", 1, 2, 1, False, [[24], [4]]),  # the second rank has no frames, and runs the spare
    ],
)
def test_logprobs_and_gradients_equal_transformers(checkpoints, model, tp, cp, pairs, packed, calls, record_property):
    results = run_ranks(tp * cp, against_transformers, checkpoints / model, tp, cp, pairs, packed)
    assert [encoded for _, encoded in results] == calls
    for errors, _ in results:
        assert_small(errors, record_property)


def group_for(config):
    """A prompt with five frame pairs, or of text alone, and completions that differ from their first token."""
    completions = [torch.arange(length) * 7 + first for first, length in enumerate((5, 1, 9, 3))]
    if not hasattr(config, "vision_config"):
        return {"input_ids": torch.arange(100, 143)[None]}, completions
    batch = samples_for(config, 5)
    pixels = batch["pixel_values_videos"].chunk(2)[0]
    prompt = {"input_ids": batch["input_ids"][:1, :47], "video_grid_thw": batch["video_grid_thw"][:1]}
    return prompt | {"pixel_values_videos": pixels}, completions


def group_as_one_pack(_, folder, tp, cp, as_trajectories):
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, expert_tensor_parallel_size=1)
    bridge, stock = AutoBridge.from_hf_pretrained(folder), stock_model(folder)
    # From 384 to 512 at TP2. Bridge 0.6 cannot load such weights into a model with a tower.
    padding = {"should_pad_vocab": "text" in folder.name, "make_vocab_size_divisible_by": 128}
    model = patch_provider(provider_for(bridge, tp, cp, **padding), vision_chunk=2 * PAIR_PATCHES).provide(True, True)
    bridge.load_hf_weights([model])
    prompt, completions = group_for(stock.config)
    length, has_tower = prompt["input_ids"].shape[1], "video_grid_thw" in prompt
    rows, patches = [], []
    model.decoder.register_forward_hook(lambda _, __, hidden: rows.append(len(hidden)))
    if has_tower:
        model.vision_model.patch_embed.register_forward_pre_hook(lambda _, inputs: patches.append(len(inputs[0])))

    wholes = [prompt | {"input_ids": torch.cat([prompt["input_ids"], tail[None]], 1)} for tail in completions]
    wanted = []
    for whole, tail in zip(wholes, completions, strict=True):
        types = {"mm_token_type_ids": 2 * (whole["input_ids"] == stock.config.video_token_id)} if has_tower else {}
        every = (stock(**whole, **types).logits[0, length - 1 : -1] / 0.7).log_softmax(-1)
        wanted.append(torch.stack([every.gather(1, tail[:, None])[:, 0], -(every.exp() * every).sum(1)], 1))
    wanted = torch.nn.utils.rnn.pad_sequence(wanted, batch_first=True)
    if as_trajectories:
        masks = [torch.arange(whole["input_ids"].shape[1]) >= length for whole in wholes]
        got = torch.stack(trajectory_logprobs(model, wholes, masks, 0.7, return_entropy=True), -1)
    else:
        got = torch.stack(completion_logprobs(model, [prompt], [completions], 0.7, return_entropy=True), -1)
    assert rows == [-(-(length + sum(map(len, completions))) // (tp * cp))]
    encoded = sum(patches)

    weights = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0))
    for scores in (got, wanted):
        (scores * weights).mean().backward()
    if has_tower:
        assert encode_prompt(model, prompt) is prompt
        model.vision_model.requires_grad_(False)
        kept = encode_prompt(model, prompt)
        patches.clear()
        torch.testing.assert_close(completion_logprobs(model, [kept], [completions], 0.7), got[..., 0])
        assert not patches
        model.vision_model.requires_grad_()
        with pytest.raises(ValueError, match="trained now"):
            completion_logprobs(model, [kept], [completions])
    gradients = reduced_gradients(bridge, model)
    for name in [name for name in gradients if "embed_tokens" in name or "lm_head" in name]:
        assert not gradients[name][384:].any()  # Bridge 0.6 exports the padding too
        gradients[name] = gradients[name][:384]
    errors = differences(gradients, by_checkpoint_name(stock))
    return errors | {"scores": (got - wanted).abs().max().item()}, encoded


def group_within(rank, budget, *arguments):
    os.environ["VLKERNELS_ACTIVATION_BUDGET"] = budget  # when it is off, Megatron's own full recomputation holds
    return group_as_one_pack(rank, *arguments)


@pytest.mark.parametrize(
    ("model", "tp", "cp", "as_trajectories", "budget"),
    [
        ("dense", 2, 2, False, "off"),
        ("moe", 1, 1, True, "auto"),
        ("text-dense", 2, 2, True, "auto"),
        ("text-moe", 2, 2, False, "off"),
    ],
)
def test_a_group_runs_as_one_pack(checkpoints, model, tp, cp, as_trajectories, budget, record_property):
    results = run_ranks(tp * cp, group_within, budget, checkpoints / model, tp, cp, as_trajectories)
    assert sum(encoded for _, encoded in results[::tp]) == (0 if "text" in model else 5 * PAIR_PATCHES)
    for errors, _ in results:
        assert_small(errors, record_property)


def documented_step(rank, folder, pp, cp):
    """Two micro-batches through the manual's `forward_step`, under Megatron's schedule and DDP."""
    parallel_state.initialize_model_parallel(1, pp, context_parallel_size=cp, expert_tensor_parallel_size=1)
    bridge, stock, stage = AutoBridge.from_hf_pretrained(folder), stock_model(folder), rank // cp
    options = {"pipeline_model_parallel_size": pp, "pipeline_dtype": torch.float32, "calculate_per_token_loss": True}
    options |= {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall", "batch_p2p_sync": False}
    provider = patch_provider(provider_for(bridge, cp=cp, **options))
    model = provider.provide(stage == 0, stage == pp - 1)
    model.model_type, model.config.finalize_model_grads_func = None, finalize_model_grads
    bridge.load_hf_weights([model])
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)

    prompt, completions = group_for(stock.config)
    if "video_grid_thw" in prompt:
        prompt["mm_token_type_ids"] = 2 * (prompt["input_ids"] == stock.config.video_token_id)
    advantages, names = torch.tensor([1.0, -2.0, 0.5, 3.0]), {"torch": torch, "parallel_state": parallel_state}
    exec(re.search(r"### Scoring a group\s+```python(.*?)```", (ROOT / "docs/megatron.md").read_text(), re.S)[1], names)
    batches = [([prompt], [completions[part]], advantages[part]) for part in (slice(0, 3), slice(3, 4))]
    get_forward_backward_func()(
        forward_step_func=names["forward_step"],
        data_iterator=iter(batches),
        model=[wrapped],
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=1,
    )
    sums = torch.stack([stock_logprobs(stock, prompt, completion).sum() for completion in completions])
    (-(advantages * sums).sum() / sum(map(len, completions))).backward()
    for parameter in model.parameters():
        parameter.data = parameter.main_grad
    gradients = dict(tuple(pair)[:2] for pair in bridge.export_hf_weights([model], show_progress=False))
    return differences(gradients, by_checkpoint_name(stock))


@pytest.mark.parametrize(("model", "pp", "cp"), [("dense", 1, 2), ("text-dense", 2, 1)])
def test_the_documented_step_gives_the_gradient_of_the_mean_loss(checkpoints, model, pp, cp, record_property):
    for errors in run_ranks(pp * cp, documented_step, checkpoints / model, pp, cp):
        assert_small(errors, record_property)


def balance_gradients(_, folder):
    """Of the balance loss alone, from a pack and from Bridge's own forward. CP makes the loss a per-token one."""
    parallel_state.initialize_model_parallel(context_parallel_size=2, expert_tensor_parallel_size=1)
    bridge, gradients = AutoBridge.from_hf_pretrained(folder), []
    batch = samples_for(transformers.AutoConfig.from_pretrained(folder), 5)
    prompt, _ = group_for(transformers.AutoConfig.from_pretrained(folder))
    prompt["input_ids"], completions = batch["input_ids"][:1, :45], list(batch["input_ids"][:, 45:])
    for run in (lambda model: completion_logprobs(model, [prompt], [completions]), lambda model: model(**batch)):
        model = patch_provider(provider_for(bridge, cp=2, moe_aux_loss_coeff=0.5)).provide(True, True)
        bridge.load_hf_weights([model])
        (run(model).sum() * 0).backward()
        gradients.append(reduced_gradients(bridge, model))
    return differences(*gradients)


def test_a_pack_has_the_balance_loss_of_its_samples(checkpoints, record_property):
    assert_small(run_ranks(2, balance_gradients, checkpoints / "moe")[0], record_property)


def gradients_in_ddp(_, folder, fused):
    install_apex()
    parallel_state.initialize_model_parallel()
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = patch_provider(provider_for(bridge), vision_chunk=2 * PAIR_PATCHES)
    provider.gradient_accumulation_fusion = fused
    model = provider.provide(True, True)
    bridge.load_hf_weights([model])
    wrapped = DistributedDataParallel(provider, DistributedDataParallelConfig(overlap_grad_reduce=True), model)
    wrapped(**samples_for(transformers.AutoConfig.from_pretrained(folder), 5)).square().mean().backward()
    wrapped.finish_grad_sync()
    assert model.language_model.output_layer.weight.grad_added_to_main_grad == fused
    return {name: parameter.main_grad.clone() for name, parameter in model.named_parameters()}


def test_apex_leaves_the_recomputed_towers_gradients_as_they_are(checkpoints, record_property):
    (fused,), (plain,) = (run_ranks(1, gradients_in_ddp, checkpoints / "dense", fused) for fused in (True, False))
    assert_small(differences(fused, plain), record_property)


def has_our_attention(provider):
    return any(isinstance(module, CoreAttention) for module in provider.provide(True, True).modules())


def only_the_patched_provider_changes(_, folder):
    parallel_state.initialize_model_parallel()
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider, other = provider_for(bridge), provider_for(bridge)
    assert has_our_attention(deepcopy(patch_provider(provider)))
    assert not has_our_attention(other)
    with pytest.raises(TypeError, match="expected a Qwen3VLModelProvider"):
        patch_provider(bridge)
    group = [{"input_ids": torch.arange(4)[None]}], [[torch.arange(2)]]
    with pytest.raises(ValueError, match="build it from patch_provider"):
        completion_logprobs(other.provide(True, True), *group)
    model = provider.provide(True, True)
    provider.mtp_num_layers = 1
    with pytest.raises(ValueError, match="because mtp_num_layers is set"):
        completion_logprobs(model, *group)
    provider.mtp_num_layers = None
    provider.expert_model_parallel_size, provider.moe_token_dispatcher_type = 2, "allgather"
    with pytest.raises(ValueError, match="needs moe_token_dispatcher_type='alltoall'"):
        completion_logprobs(model, *group)
    provider.expert_model_parallel_size = 1
    provider.attention_dropout = 0.1
    with pytest.raises(ValueError, match="attention_dropout"):
        provider.provide(True, True)


def test_only_the_patched_provider_changes(checkpoints):
    run_ranks(1, only_the_patched_provider_changes, checkpoints / "dense")
