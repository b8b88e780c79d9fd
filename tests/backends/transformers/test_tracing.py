"""The patched model on tensors without values, which is how memory and FLOPs are measured at real sizes."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import vlkernels as vlk
from instruments.reference_workload import config_8b, random_model, reference_group
from instruments.traces import trace_tower, trace_update
from tests.support.models import completions, new_model, prompt, video
from vlkernels.backends.transformers.demo_models import with_checkpointing, with_lora


def test_fake_tensors_count_the_flops_of_a_real_run():
    prompts, groups = [prompt(video())], [completions(4, 5)]

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            vlk.completion_logprobs(vlk.patch(model, vision_chunk=48), prompts, groups).sum().backward()
        return counter.get_total_flops()

    real, config = flops(new_model(device="cpu")), new_model().config
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert flops(random_model(config, "cpu", torch.float32)) == real


def test_offload_takes_the_checkpoints_off_the_device():
    def peak(layers, offload):
        model = with_lora(with_checkpointing(random_model(config_8b(layers, tower_depth=1), "meta")), 32).train()
        return trace_update(model, 32, offload=offload).peak

    checkpoint = (reference_group(32, "meta").prompt_tokens + 16 * 124) * 4096 * 2
    assert peak(8, offload=False) - peak(8, offload=True) >= 4 * checkpoint
    assert peak(8, offload=True) - peak(5, offload=True) < checkpoint / 2


def test_a_trained_towers_memory_does_not_grow_with_the_frames():
    assert abs(trace_tower(24, trained=True, patched=True) - trace_tower(40, trained=True, patched=True)) < 0.001
