"""The kernels as machine code, built through their real launchers. CI also reports on every configuration."""

import json
import subprocess

import pytest

from tests.support.processes import ROOT, run, run_python


@pytest.mark.slow
def test_tuned_kernels_use_wgmma_and_do_not_spill():
    result = run("-m", "benchmarks.compile_report", "--arch", "sm_90", "--json", "--tuned")
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert {row["spill_bytes"] for row in rows} == {0}
    attention = [row for row in rows if row["op"] == "attention" and row["kernel"] != "attention_delta_kernel"]
    assert "attention_dkv_kernel with dQ" in {row["kernel"] for row in attention}
    assert {row["matmul"] for row in attention} == {"wgmma"}
    assert {f"bfloat16, head size {dim}" for dim in (72, 128, 256)} <= {row["configuration"] for row in attention}


@pytest.mark.slow
def test_no_length_mask_or_layout_length_causes_a_recompile():
    output = run_python(
        """
        import torch, vlkernels as vlk
        from instruments.offline_compiler import compiling_for
        from vlkernels.doctor.cases import fused_cases

        def compiled(tokens, mask):
            with compiling_for(90) as driver:
                q, k, v = (torch.zeros(h, tokens, 128).bfloat16().requires_grad_().transpose(0, 1) for h in (32, 8, 8))
                vlk.attention(q, k, v, mask, backend="triton").sum().backward()
                for case in fused_cases(tokens, torch.bfloat16, torch.device("cpu")).values():
                    case.run("triton")
            return len(driver.loaded)

        print(compiled(300, vlk.Mask.causal([300])) > 3)
        print(compiled(1, vlk.Mask.causal([1])), compiled(256, vlk.Mask.bidirectional([128, 128])))
        print(compiled(77, vlk.Mask.shared_prefix([(70, [3, 4])])))
        """
    )
    assert output.split() == ["True", "0", "0", "0"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    program = tmp_path_factory.mktemp("asan") / "pack_frames"
    sources = ["tests/ops/pack_frames_sanitized.cpp", "csrc/pack_frames_cpu.cpp"]
    flags = ["-std=c++17", "-O1", "-g", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["c++", *flags, *sources, "-o", program], cwd=ROOT, check=True)
    return program


def test_the_shared_body_is_clean_under_address_sanitizer(sanitized):
    result = subprocess.run([sanitized], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "108 clean runs\n"), result.stderr


def test_address_sanitizer_catches_a_planted_overrun(sanitized):
    assert "heap-buffer-overflow" in subprocess.run([sanitized, "overrun"], capture_output=True, text=True).stderr
