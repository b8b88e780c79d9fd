"""Peak memory of vLLM's own tower at the 8B's sizes, stock and with the plugin, traced on meta tensors.

Run, where vLLM is installed: python -m benchmarks.trace.vllm_tower [--all]
It fails if the figure for 180 frames of 1152x640 is over its bound.
"""

import argparse
import os
import sys
from typing import Any

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import torch
from torch import Tensor
from vllm.utils.torch_utils import set_default_torch_dtype

from instruments.hosts.vllm_tower import new_tower, one_rank
from instruments.meter import Meter, StockOnMeta
from instruments.reference_workload import config_8b
from vlkernels.integrations import vllm as plugin

GIB, BOUND = 2**30, 2.5
CLIPS = [(180, 640, 1152), (180, 352, 384), (768, 640, 1152)]  # frames, height, width


class _VllmOnMeta(StockOnMeta):
    """Keeps the lengths of the frame pairs real, and runs the op that reads them in the open."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.to and args[0].dtype == torch.int32:
            return args[0]
        if "torch_sdpa_wrapper" in str(function):
            return torch.empty_like(args[0])  # all that FlashAttention allocates
        return super().__torch_function__(function, types, args, kwargs)


def peak_gib(tower: Any, frames: int, height: int, width: int) -> float:
    """Beyond the weights and the uint8 pixels, with the output."""
    grid = [frames // 2, height // 16, width // 16]
    pixels = torch.empty(grid[0] * grid[1] * grid[2], 1536, dtype=torch.uint8, device="meta")
    with torch.no_grad(), Meter([*tower.parameters(), *tower.buffers(), pixels]) as meter, _VllmOnMeta():
        tower(pixels, [grid])
    return meter.peak / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also a smaller and a longer clip")
    clips = CLIPS if parser.parse_args().all else CLIPS[:1]
    with one_rank():
        with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
            tower = new_tower(config_8b())
        stock = [peak_gib(tower, *clip) for clip in clips]
        plugin.enable()
        chunked = [peak_gib(tower, *clip) for clip in clips]
    print("| Frames | Size | Stock (GiB) | With the plugin (GiB) |\n|---|---|---|---|")
    for (frames, height, width), before, after in zip(clips, stock, chunked, strict=True):
        print(f"| {frames} | {width}x{height} | {before:.2f} | {after:.2f} |")
    if not chunked[0] <= BOUND < stock[0]:
        sys.exit(f"the plugin must bring the tower under {BOUND} GiB")


if __name__ == "__main__":
    main()
