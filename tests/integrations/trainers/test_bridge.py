"""Megatron-Bridge's real Qwen3-VL from a patched provider, against unpatched Transformers; and verl's entry point."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import transformers
from megatron.bridge import AutoBridge
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import _allreduce_non_tensor_model_parallel_grads
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection

from instruments.hosts.engine_stand_ins import install_apex
from tests.integrations.trainers.comparing import assert_small, differences
from tests.support.ranks import run_ranks
from vlkernels.integrations.megatron import CoreAttention, patch_provider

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


def provider_for(bridge, tp=1, cp=1):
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
        "freeze_language_model": False,
        "freeze_vision_model": False,
    }
    fusions = [name for name in vars(provider) if name.endswith("_fusion")]
    provider.apply_overrides_and_finalize(dtype=torch.float32, overrides=options | dict.fromkeys(fusions, False))
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    return provider


def against_transformers(rank, folder, tp, cp, pairs, packed):
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, expert_tensor_parallel_size=1)
    bridge = AutoBridge.from_hf_pretrained(folder)
    model = patch_provider(provider_for(bridge, tp, cp), vision_chunk=2 * PAIR_PATCHES).provide(True, True)
    bridge.load_hf_weights([model])
    calls = []
    model.vision_model.patch_embed.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))

    stock = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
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

    model.ddp_config = DistributedDataParallelConfig()
    _allreduce_non_tensor_model_parallel_grads([model], model.config, parallel_state.get_tensor_model_parallel_group())
    for name, parameter in model.named_parameters():  # so that Bridge exports the gradients under Transformers' names
        expert = "experts" in name
        group = parallel_state.get_expert_data_parallel_group() if expert else model.pg_collection.cp
        dist.all_reduce(parameter.grad, group=group)
        parameter.data = parameter.grad
    gradients = dict(tuple(pair)[:2] for pair in bridge.export_hf_weights([model], show_progress=False))
    errors = differences(gradients, {name: parameter.grad for name, parameter in stock.named_parameters()})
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
    provider.attention_dropout = 0.1
    with pytest.raises(ValueError, match="attention_dropout"):
        provider.provide(True, True)


def test_only_the_patched_provider_changes(checkpoints):
    run_ranks(1, only_the_patched_provider_changes, checkpoints / "dense")
