"""What would fail on a GPU and can be found without one: tensors on the wrong device, and CUDA calls at import."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForImageTextToText

import vlkernels as vlk
from instruments.fake_gpu import fake_h100
from tests.support.fake_gpu import DeviceRules
from tests.support.models import mixed_groups, new_model
from tests.support.processes import run_python
from vlkernels.distributed import consistency
from vlkernels.ops.gelu import gelu


def rehearsed(moe, layers=4, recurrent=False, **options):
    """The forward on a fake GPU, with the prompts left on the CPU as a processor gives them."""
    config, (prompts, groups) = (
        new_model(moe, "cpu", num_hidden_layers=layers, recurrent=recurrent).config,
        mixed_groups(),
    )
    with fake_h100():
        with torch.device("cuda"):
            model = vlk.patch(AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16), **options)
        with DeviceRules() as rules, torch.no_grad():
            results = vlk.completion_logprobs(model, prompts, groups, return_entropy=True)
    assert [(x.shape, x.device.type) for x in results] == [((9, 9), "cuda")] * 2
    return rules


@pytest.mark.parametrize("moe", [False, True])
def test_the_forward_keeps_its_tensors_on_the_gpu_and_copies_nothing_for_each_layer(moe):
    rules = rehearsed(moe)
    assert {"attention_forward", "add_layer_norm", "rotate_qk", "norm_rotate", "logprob"} <= set(rules.calls)
    assert rules.copies == rehearsed(moe, layers=6).copies


@pytest.mark.slow
def test_recurrent_layers_copy_nothing_to_the_gpu():
    fewer, more = (rehearsed(False, layers, recurrent=True) for layers in (6, 7))
    assert fewer.calls["delta_rule"] < more.calls["delta_rule"]
    assert fewer.copies == more.copies


@pytest.mark.parametrize(("all_to_all", "recurrent"), [(1, False), (2, False), (4, False), (2, True)])
def test_context_parallel_ranks_send_only_gpu_tensors(all_to_all, recurrent, monkeypatch):
    monkeypatch.setattr(consistency, "_all_gather", lambda words, comm: words[None].repeat(comm.size, 0))
    dist.init_process_group("cuda:fake", store=FakeStore(), rank=1, world_size=4)
    try:
        rules = rehearsed(False, recurrent=recurrent, cp_group=dist.group.WORLD, all_to_all=all_to_all)
    finally:
        dist.destroy_process_group()
    assert rules.calls["send"]
    assert rules.calls["attention_forward" if all_to_all == 4 else "attention_forward_into"] >= (1 if recurrent else 4)


def test_the_rehearsal_catches_a_tensor_left_on_the_cpu():
    with fake_h100(), DeviceRules(), pytest.raises(AssertionError, match="given a CPU tensor"):
        gelu(torch.empty(3, 8), "triton")


@pytest.mark.slow
def test_no_test_or_benchmark_starts_cuda_on_import():
    """Forked ranks import their test's module, and CUDA cannot start after a fork."""
    output = run_python(
        """
        import contextlib, importlib, pathlib, pytest, torch, peft, transformers.models.qwen3_vl.modeling_qwen3_vl
        def refuse():
            raise RuntimeError("CUDA was started")
        torch.cuda.is_available, torch.cuda.device_count, torch.cuda._lazy_init = lambda: True, lambda: 1, refuse
        files = [path for folder in ("tests", "benchmarks") for path in pathlib.Path(folder).rglob("test_*.py")]
        hosted = {"engines", "swift_rlhf", "trainers", "trl"}  # these run in their frameworks' environments alone
        for path in files:
            if not hosted & set(path.parts) and "swift_step" not in path.name:
                with contextlib.suppress(pytest.skip.Exception):  # it needs a framework's environment
                    importlib.import_module(".".join(path.with_suffix("").parts))
        from tests.support.attention import DEVICE
        print(DEVICE, len(files) > 30)
        """
    )
    assert output.split() == ["cuda", "True"]
