"""Each kernel's check on first use: what it catches, what it remembers, and what it leaves alone."""

import json
import os
import subprocess
import warnings
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vlkernels as vlk
from tests.conftest import real_passes
from tests.support.attention import DEVICE, HERE, Case, assert_all_close, dense_results, our_results, random_inputs
from tests.support.ranks import run_ranks
from vlkernels.doctor.cases import fused_cases
from vlkernels.native import libraries
from vlkernels.ops import checks, pack_frames
from vlkernels.ops.attention import library_torch
from vlkernels.ops.attention.choice import Kernel, kernels_of
from vlkernels.ops.attention.costs import ATOMIC
from vlkernels.ops.attention.kernels.launchers import TritonBackend
from vlkernels.ops.decode import kernels_are_sound
from vlkernels.ops.dtypes import dtype_name
from vlkernels.ops.gelu import gelu
from vlkernels.ops.gelu import kernel as gelu_kernel

pytestmark = pytest.mark.usefixtures("first_use")

GROUP = Case("shared_prefix", [(20, [3, 6])])
LAUNCHERS = [
    ("add_layer_norm", "add_layer_norm.forward"),
    ("add_layer_norm", "add_layer_norm.backward"),
    ("rotary", "rotary.forward"),
    ("rotary", "rotary.backward"),
    ("norm_rotary", "rotary.forward"),
    ("norm_rotary", "rotary.backward"),
    ("gelu", "gelu.gelu"),
    ("logprob", "logprob.forward"),
    ("logprob", "logprob.backward"),
    ("place_rows", "rows.place_rows_forward"),
    ("place_rows", "rows.place_rows_backward"),
    ("merge", "merge.merge_outputs"),
    ("step_lora", "step_lora.updates"),
    ("decode", "decode.decode"),
    ("decode", "decode.common_pages"),
]


def spoiled(function, fault):
    """A wrong kernel is off in one value: of its result, or else of the first tensor that it writes."""

    def run(*arguments, **keywords):
        if fault == "raises":
            raise RuntimeError("invalid argument")
        result = function(*arguments, **keywords)
        written = result[-1] if isinstance(result, tuple) else result
        written = arguments[0] if written is None or not written.numel() else written
        written[(-1,) * written.ndim] += 1
        return result

    return run


def the_one_warning(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [work(), work()]
    (warning,) = (str(warning.message) for warning in caught if "vlkernels" in str(warning.message))
    return results[0], warning


def small_gelu():
    return gelu(torch.ones(3, 8, device=DEVICE), "triton")


@pytest.mark.parametrize("fault", ["wrong", pytest.param("raises", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kernel", "launcher"), LAUNCHERS)
def test_a_bad_fused_kernel_is_replaced_with_one_warning(kernel, launcher, fault, monkeypatch):
    case, (module, name) = fused_cases(2, torch.float32, HERE, 300)[kernel], launcher.split(".")
    module = import_module(f"vlkernels.ops.{'attention.kernels.merge' if module == 'merge' else f'{module}.kernel'}")
    monkeypatch.setattr(module, name, spoiled(getattr(module, name), fault))
    results, warning = the_one_warning(lambda: case.run("triton"))
    assert f"{kernel} failed its check" in warning
    assert {"wrong": "times plain PyTorch's", "raises": "RuntimeError: invalid argument"}[fault] in warning
    assert checks.error_ratio(results, case.run("torch"), case.run("torch", torch.float64)) <= 2


@pytest.mark.parametrize("fault", ["wrong", "raises"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("backend", "owner"), [("triton", TritonBackend), ("torch", library_torch)])
def test_a_bad_attention_kernel_is_replaced_with_one_warning(backend, owner, direction, fault, monkeypatch):
    monkeypatch.setattr(owner, direction, spoiled(getattr(owner, direction), fault))
    inputs = random_inputs(29, heads=1, kv_heads=1, dim=16)
    results, warning = the_one_warning(lambda: our_results(GROUP, inputs, backend=backend))
    assert f"attention/{backend} failed its check ({direction}, float32, head size 16)" in warning
    assert_all_close(results, dense_results(GROUP, inputs))


def test_an_engine_learns_before_it_captures_that_decoding_is_unsound(first_use):
    sizes = 2, 1, 16, 16, torch.float32, HERE
    with (
        mock.patch("vlkernels.ops.decode.kernel.decode", side_effect=OSError),
        pytest.warns(UserWarning, match="decode"),
    ):
        assert not kernels_are_sound(*sizes)
    first_use.restart()
    assert kernels_are_sound(*sizes)


def test_with_no_sound_attention_kernel_there_is_no_result(monkeypatch):
    for owner in (TritonBackend, library_torch):
        monkeypatch.setattr(owner, "forward", spoiled(None, "raises"))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="no attention kernel passed"):
        vlk.attention(*random_inputs(29)[:3], GROUP.mask)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_bad_native_library_is_replaced_with_one_warning(fault, monkeypatch):
    monkeypatch.setattr(libraries, "pack_frames_into", spoiled(libraries.pack_frames_into, fault))
    frames = torch.randint(256, (2, 3, 32, 64), dtype=torch.uint8, device=DEVICE)
    rows, warning = the_one_warning(lambda: vlk.pack_frames(frames))
    assert "pack_frames failed" in warning
    assert torch.equal(rows, pack_frames.naive.pack_frames(frames, torch.bfloat16, [0.5] * 3, [0.5] * 3))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_kernel_that_is_wrong_only_when_it_accumulates_still_serves_otherwise(direction, monkeypatch):
    right = getattr(TritonBackend, direction)
    monkeypatch.setattr(TritonBackend, direction, lambda *x: right(*x[: 6 if direction == "forward" else 9]))
    qkv = random_inputs(4, heads=1, kv_heads=1, dim=16)[:3]
    assert Kernel("triton").passes(direction, qkv, None)
    with pytest.warns(UserWarning, match="into float32"):
        assert not Kernel("triton").passes(direction, qkv, torch.float32)


def test_each_variant_is_checked_once_and_a_later_process_remembers(first_use, monkeypatch):
    monkeypatch.setattr(gelu_kernel, "gelu", launcher := mock.Mock(wraps=gelu_kernel.gelu))

    def launches(rows, width, dtype=torch.float32):
        launcher.reset_mock()
        gelu(torch.ones(rows, width, dtype=dtype, device=DEVICE), "triton")
        return launcher.call_count

    assert [launches(3, 8), launches(5, 8), launches(3, 16), launches(3, 8, torch.float16)] == [2, 1, 2, 2]
    first_use.restart()
    assert launches(3, 8) == 1
    for path in first_use.folder.rglob("gelu-*.json"):
        path.write_text(path.read_text()[:20])
    first_use.restart()
    assert launches(3, 8) == 2
    monkeypatch.setattr(vlk, "__version__", "99")
    first_use.restart()
    assert launches(3, 8) == 2


def test_a_wrong_result_is_remembered(first_use):
    with mock.patch.object(gelu_kernel, "gelu", spoiled(gelu_kernel.gelu, "wrong")), pytest.warns(UserWarning):
        small_gelu()
    first_use.restart()
    with pytest.warns(UserWarning, match="times plain PyTorch's"):
        small_gelu()


MEMORY_FAULTS = [
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
]
OTHER_FAULTS = [
    RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
    subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"]),
    AssertionError("libcuda.so cannot found!"),
    OSError("No space left on device"),
    MemoryError(),
]


@pytest.mark.parametrize("error", MEMORY_FAULTS + OTHER_FAULTS, ids=lambda error: repr(error)[:40])
def test_a_kernel_that_could_not_run_serves_the_next_process(error, first_use):
    with mock.patch.object(gelu_kernel, "gelu", side_effect=error), pytest.warns(UserWarning, match="gelu failed"):
        small_gelu()
    assert first_use.stored() == []
    first_use.restart()
    with mock.patch.object(gelu_kernel, "gelu", wraps=gelu_kernel.gelu) as launcher:
        small_gelu()
    assert launcher.call_count == 2


@pytest.mark.parametrize("error", MEMORY_FAULTS, ids=["triton", "cublas", "cudnn"])
def test_memory_that_pytorchs_cache_holds_does_not_cost_a_run_its_kernel(error, first_use, monkeypatch):
    right = gelu_kernel.gelu
    monkeypatch.setattr(gelu_kernel, "gelu", mock.Mock(side_effect=error))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: monkeypatch.setattr(gelu_kernel, "gelu", right))
    small_gelu()
    assert [check["failure"] for check in first_use.stored()] == [""]


@pytest.mark.parametrize("cause", ["CUDA error: uncorrectable ECC error encountered", "CUDA error: out of memory"])
def test_a_device_that_fails_by_itself_is_not_held_against_a_kernel(cause, first_use):
    with (
        mock.patch.object(gelu_kernel, "gelu", side_effect=RuntimeError(cause)),
        mock.patch.object(checks, "_wait_for", side_effect=[None, RuntimeError(cause)]),
        pytest.raises(RuntimeError, match=f"^{cause}"),
    ):
        small_gelu()
    assert first_use.stored() == []


def test_running_out_of_memory_is_not_held_against_a_kernel():
    with (
        mock.patch.object(gelu_kernel, "gelu", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        small_gelu()
    assert small_gelu().isfinite().all()


def test_a_kernel_that_crashes_the_device_is_never_tried_again(first_use, monkeypatch):
    monkeypatch.setattr(gelu_kernel, "gelu", launcher := mock.Mock(side_effect=RuntimeError("illegal address")))
    with (
        mock.patch.object(checks, "_wait_for", side_effect=[None, RuntimeError("illegal address")]),
        pytest.raises(RuntimeError, match=r"gelu crashed the device.*start the program again"),
    ):
        small_gelu()
    first_use.restart()
    with pytest.warns(UserWarning, match="crashed the device"):
        small_gelu()
    with checks.examining(HERE) as done:
        small_gelu()
    assert (launcher.call_count, [check.crashed for check in done]) == (1, [True])


def test_a_home_that_cannot_be_written_costs_only_the_memory(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # no folder can be made in a file, not even by root
    monkeypatch.delenv("VLKERNELS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(gelu_kernel, "gelu", launcher := mock.Mock(wraps=gelu_kernel.gelu))
    assert torch.equal(small_gelu(), small_gelu())
    assert launcher.call_count == 3


def _start_together(rank, folder):
    os.environ["VLKERNELS_CACHE_DIR"], checks.passes = folder, real_passes
    torch.distributed.barrier()
    inputs = random_inputs(29, device="cpu")
    assert_all_close(our_results(GROUP, inputs), dense_results(GROUP, inputs))


@pytest.mark.slow
def test_eight_ranks_start_together(tmp_path):
    run_ranks(8, _start_together, str(tmp_path))
    stored = [json.loads(path.read_text()) for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted((check["variant"].split(",")[0], check["failure"]) for check in stored) == [
        ("backward", ""),
        ("forward", ""),
    ]


def test_the_caller_notices_nothing_of_a_check(first_use):
    """Not in its random numbers, its FLOPs, or the tensors that a checkpoint counts."""
    q = random_inputs(29, heads=1, kv_heads=1, dim=16)[0].requires_grad_()

    def step():
        def block(q):
            return gelu(vlk.attention(q, q, q, GROUP.mask, backend="triton").flatten(1), "triton")

        torch.manual_seed(0)
        np.random.seed(0)
        with FlopCounterMode(display=False) as counter, torch.autocast(DEVICE, torch.float16):
            (grad,) = torch.autograd.grad(checkpoint(block, q, use_reentrant=False).sum(), q)
        return grad.tolist(), counter.get_total_flops(), torch.rand(()), torch.rand((), device=DEVICE), np.random.rand()

    assert step() == step()
    assert len(first_use.stored()) == 4


def test_a_trace_runs_no_check_and_its_graph_checks_when_it_runs(first_use, monkeypatch):
    monkeypatch.setattr(gelu_kernel, "gelu", spoiled(gelu_kernel.gelu, "wrong"))
    x = torch.randn(3, 8, device=DEVICE)
    with FakeTensorMode() as mode:
        gelu(mode.from_tensor(x), "triton")
    gelu(x.to("meta"), "triton")
    graph, _ = torch._dynamo.export(lambda x: gelu(x, "triton"))(x)
    assert first_use.stored() == []
    with pytest.warns(UserWarning, match="gelu failed"):
        torch.testing.assert_close(graph(x), gelu(x, "torch"))


def test_under_capture_only_what_has_passed_before_serves(first_use, monkeypatch):
    small_gelu()
    first_use.restart()
    monkeypatch.setattr(checks, "is_capturing", lambda _: True)
    monkeypatch.setattr(gelu_kernel, "gelu", launcher := mock.Mock(wraps=gelu_kernel.gelu))
    monkeypatch.setattr(TritonBackend, "forward", None)
    small_gelu()
    gelu(torch.ones(3, 16, device=DEVICE), "triton")
    inputs = random_inputs(29)
    assert_all_close(our_results(GROUP, inputs, backend="triton"), dense_results(GROUP, inputs))
    assert (launcher.call_count, len(first_use.stored())) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=dtype_name)
def test_sound_kernels_pass_in_every_variant(dtype, first_use):
    for case in fused_cases(2, dtype, HERE, 9000).values():
        case.run("triton")
    for dim in (128, 72, 256) if dtype == torch.bfloat16 else (128, 72):
        qkv = [x[:, :heads] for x, heads in zip(random_inputs(4, 3, 3, dim, dtype), (2, 1, 1), strict=False)]
        for kernel in (Kernel("triton"), *kernels_of(ATOMIC, qkv[0]), Kernel("torch", library_torch)):
            for into in (None, torch.float32):
                assert kernel.passes("backward", qkv, into)
            for into in () if kernel.name == ATOMIC else (None, torch.float32, dtype):
                assert kernel.passes("forward", qkv, into)
    print(sorted((round(check["error_ratio"], 2), check["kernel"]) for check in first_use.stored())[-5:])
    assert not any(check["failure"] for check in first_use.stored())
