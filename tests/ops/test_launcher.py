"""Triton's real compiler and launcher, on a stand-in for the CUDA driver that holds them to an H100's limits."""

import subprocess
import textwrap
from pathlib import Path

import pytest
import triton

from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.slow

START = """
import ctypes, warnings, torch, triton, vlkernels as vlk
from unittest.mock import patch
from triton.backends.nvidia.driver import CudaDriver
from vlkernels.ops.attention.kernels.tiles import TUNED, Tile, Tiles

library = ctypes.CDLL("libcuda.so.1")
driver = CudaDriver()
driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: 0
driver.get_device_capability = lambda _: (9, 0)
triton.runtime.driver.set_active(driver)
patch("vlkernels.ops.launching.why_unsupported", return_value=None).start()
count = lambda name: ctypes.c_int.in_dll(library, name).value
"""


@pytest.fixture(scope="module")
def on_the_stand_in(tmp_path_factory):
    folder, headers = tmp_path_factory.mktemp("driver"), Path(triton.__file__).parent / "backends/nvidia/include"
    flags = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, ROOT / "tests/support/libcuda.c", "-o", folder / "libcuda.so.1"], check=True)
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "VLKERNELS_CACHE_DIR"), str(folder))
    return lambda code: run_python(START + textwrap.dedent(code), **paths).splitlines()


def test_every_tuned_kernel_launches_and_a_bad_launch_is_refused(on_the_stand_in):
    lines = on_the_stand_in(
        """
        from instruments.launches import launches
        from vlkernels.ops.gelu.kernel import gelu_kernel
        from vlkernels.layout.mask import spans_of
        from vlkernels.ops.attention.kernels.launchers import TritonBackend

        patch("vlkernels.ops.checks.passes", return_value=True).start()
        for launch in launches(90):
            if launch.tuned:
                before = count("launches")
                launch.run()
                assert count("launches") > before, launch

        mask = vlk.Mask.shared_prefix([(259_692, [124] * 16)])  # the whole context; no page of these is touched
        q, k = (torch.empty(len(mask), heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
        launched, described, table = count("launches"), count("descriptors"), (spans_of(mask).tobytes(), 0.1)
        out, lse = TritonBackend().forward(q, k, k, *table)
        for atomic in (False, True):
            TritonBackend(atomic).backward(q, q, k, k, out, lse, *table, [torch.empty(x.shape) for x in (q, k, k)])
        print(count("launches") - launched, count("descriptors") - described)
        try:
            gelu_kernel[1, 65_536](q, q, None, 1, 1, BLOCK=128)
        except RuntimeError as error:
            print(error)
        """
    )
    assert lines[0] == "5 2"
    assert "gridDimY <= 65535" in lines[1]


@pytest.mark.parametrize(
    ("tile", "cause"),
    [
        ("Tile(64, 64, 4, 2)", "its error is"),
        ("Tile(48, 64, 4, 2)", "CompilationError"),
        ("Tile(64, 128, 4, 9)", "OutOfResources"),
    ],
)
def test_a_kernel_that_writes_nothing_does_not_compile_or_does_not_fit_is_replaced(tile, cause, on_the_stand_in):
    (warning,) = on_the_stand_in(
        f"""
        import os, tempfile
        os.environ["VLKERNELS_CACHE_DIR"] = tempfile.mkdtemp(dir=os.environ["VLKERNELS_CACHE_DIR"])
        TUNED[90, 128] = Tiles(*[{tile}] * 3)
        q, mask = torch.randn(90, 2, 128).half(), vlk.Mask.shared_prefix([(70, [9, 11])])
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                assert torch.equal(*(vlk.attention(q, q, q, mask, backend=name) for name in ("triton", "torch")))
        print(*(warning.message for warning in caught), sep="\\n")
        """
    )
    assert "attention/triton failed its check (forward, float16, head size 128)" in warning
    assert cause in warning
