"""Compile flash-attn-4 for sm_90 through our "flash" back end, and set its inner loop beside ours. No GPU is needed.

Run: python -m benchmarks.compile_report.flash_attn_4
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import vlkernels as vlk
from instruments.launches import run_attention
from instruments.offline_compiler import compiling_for, count_opcodes, inner_loop, machine_code
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention import library_flash
from vlkernels.ops.attention.sliced import SlicedBackend


def their_forward_kernels(folder: Path) -> dict[str, bytes]:
    """Both directions go through the real adapter, on fake tensors, so a changed signature fails here."""
    os.environ.update(FLASH_ATTENTION_ARCH="sm_90", CUTE_DSL_ARCH="sm_90a", FLASH_ATTENTION_NUM_SMS="132")
    os.environ.update(CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=str(folder))
    found = library_flash.installed(9)
    if not found or found[0].generation != 4:
        sys.exit("flash-attn-4 is not installed; run pip install '.[flash]'")
    backend, kernels = SlicedBackend(found[0], merge_on="torch"), {}
    for name, mask in {"causal": vlk.Mask.causal([4096]), "dense": vlk.Mask.bidirectional([4096])}.items():
        with FakeTensorMode():
            q, k = (torch.empty(4096, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8))
            out, lse = backend.forward(q, k, k, spans_of(mask).tobytes(), 0.1)
            results = (out, lse, *backend.backward(q, q, k, k, out, lse, spans_of(mask).tobytes(), 0.1))
        assert [x.shape for x in results] == [q.shape, (32, 4096), q.shape, k.shape, k.shape]
        (cubin,) = folder.glob("*ForwardSm90*.cubin")
        kernels[f"flash-attn-4, {name}"] = cubin.read_bytes()
        cubin.unlink()
    return kernels


def main() -> None:
    # Its compiler prints pages of deprecation notices.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True):
        kernels = their_forward_kernels(Path(folder))
    with compiling_for(90) as driver:
        run_attention(128, torch.bfloat16)
    loops = {
        name: inner_loop(machine_code(cubin))
        for name, cubin in (kernels | {"vlkernels": driver.loaded[0].cubin}).items()
    }
    for name, loop in loops.items():
        print(
            f"{name}: {len(loop)} instructions;",
            ", ".join(f"{n} {op}" for op, n in count_opcodes(loop).most_common(10)),
        )
    assert len({(count_opcodes(loop)["HGMMA"], count_opcodes(loop)["MUFU"]) for loop in loops.values()}) == 1, (
        "tiles differ"
    )
    ratio = len(loops.pop("vlkernels")) / min(map(len, loops.values()))
    print(f"Ours over the shorter of theirs: {ratio:.3f}")
    if ratio > 1.1:
        sys.exit("the forward's inner loop is more than 1.1 times as long as flash-attn-4's")


if __name__ == "__main__":
    main()
