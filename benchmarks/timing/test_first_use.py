"""What the checks on first use cost a process, beyond compiling, for the kernels of one update."""

import torch

import vlkernels as vlk
from benchmarks.timing.results import DEVICE
from vlkernels.doctor.cases import fused_cases, random_tensor
from vlkernels.ops import checks


def test_first_use(compare, sized, tmp_path_factory, monkeypatch):
    dtype, prompt = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32, sized(smoke=64, cpu=64, gpu=8000)
    masks = {
        (32, 8, 128): vlk.Mask.shared_prefix([(prompt, [124, 9])]),
        (16, 16, 72): vlk.Mask.bidirectional([1856] * 4 if prompt > 64 else [64]),
    }
    cases = fused_cases(32, dtype, DEVICE, 5000).values()

    def work(on_disk, in_memory):
        monkeypatch.setenv("VLKERNELS_CACHE_DIR", str(folder if on_disk else tmp_path_factory.mktemp("cold")))
        if not in_memory:
            checks._known.clear()
            checks._stack_digest.cache_clear()
        for (heads, kv_heads, dim), mask in masks.items():
            qkv = [
                random_tensor(len(mask), n, dim, dtype=dtype, device=DEVICE).requires_grad_()
                for n in (heads, kv_heads, kv_heads)
            ]
            vlk.attention(*qkv, mask).sum().backward()
        for case in cases:
            case.run("auto")

    folder = tmp_path_factory.mktemp("warm")
    entries = {
        "a later process": lambda: lambda: work(on_disk=True, in_memory=False),
        "the first process": lambda: lambda: work(on_disk=False, in_memory=False),
        "a later call": lambda: lambda: work(on_disk=True, in_memory=True),
    }
    compare("first-use checks", entries, rounds=3)
