"""Time each attention kernel under other tiles, to update `tiles.py`. Run through `benchmarks.gpu`."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.timing.peers import Shape
from benchmarks.timing.results import DEVICE, Results, quantiles
from vlkernels.doctor.measure import timed
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention.kernels.launchers import TritonBackend
from vlkernels.ops.attention.kernels.tiles import Tile, Tiles, tiles_for
from vlkernels.ops.launching import architecture

# (queries, keys, warps, stages), the likeliest first, since the sweep may run out of time.
CANDIDATES = {
    "forward": [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (64, 64, 4, 3), (128, 64, 4, 3), (64, 128, 4, 2)],
    "dq": [(128, 64, 8, 3), (128, 64, 8, 2), (64, 64, 4, 3), (128, 32, 8, 4), (128, 128, 8, 2), (64, 64, 4, 2)],
    "dkv": [(64, 128, 8, 3), (32, 128, 8, 3), (64, 128, 8, 2), (64, 64, 4, 2), (32, 128, 8, 5), (32, 64, 4, 3)],
    "dqkv": [(32, 128, 8, 3), (64, 128, 8, 2), (64, 64, 8, 2), (64, 128, 8, 3), (64, 64, 4, 2), (32, 128, 8, 5)],
}
# At head size 256 few tiles fit, "dkv" serves dK alone, and there is no five-product form.
WIDE_CANDIDATES = {
    "forward": [(128, 64, 8, 2), (128, 32, 8, 4), (64, 64, 4, 3)],
    "dq": [(128, 32, 8, 3), (128, 32, 8, 2), (64, 64, 4, 2)],
    "dkv": [(32, 128, 8, 3), (32, 128, 8, 2), (64, 64, 4, 2)],
    "dv": [(32, 128, 8, 3), (64, 128, 8, 2), (32, 128, 8, 4)],
}


def trials(smoke: bool) -> Iterator[tuple[int, str, Tile]]:
    for place, dim in itertools.product(range(1 if smoke else 6), (128, 72, 256)):
        for kernel, tiles in (WIDE_CANDIDATES if dim == 256 else CANDIDATES).items():
            for tma in (False, True) if dim != 72 and architecture() >= 90 else (False,):
                yield from ((dim, kernel, Tile(*tile, tma)) for tile in tiles[place : place + 1])


def try_tiles(dim: int, tiles: Tiles, kernel: str, smoke: bool) -> list[float]:
    """Seconds per call. The backward time is that of all its kernels, of which only one is varied."""
    shape = (
        Shape("causal", 260 if smoke else 16_384)
        if dim != 72
        else Shape("bidirectional", 140 if smoke else 1856, 1 if smoke else 4)
    )
    heads = (2, 1, 1) if smoke else {128: (32, 8, 8), 256: (16, 4, 4), 72: (16, 16, 16)}[dim]
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
    q, k, v = (torch.randn(len(shape.mask), count, dim, device=DEVICE).to(dtype) for count in heads)
    arguments = spans_of(shape.mask).tobytes(), dim**-0.5
    out, lse = TritonBackend().forward(q, k, v, *arguments)

    def run(backend: TritonBackend) -> tuple[torch.Tensor, ...]:
        if kernel == "forward":
            return backend.forward(q, k, v, *arguments)
        return backend.backward(q, q, k, v, out, lse, *arguments)

    tried = partial(run, TritonBackend(kernel == "dqkv", tiles))
    torch.testing.assert_close(tried(), run(TritonBackend()), atol=0.03, rtol=0.03)
    return [timed(tried, DEVICE)[1] for _ in range(1 if smoke else 11)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    results = Results(options.results, options.smoke)
    for dim, kernel, tile in trials(options.smoke):
        shipped = tiles_for(architecture(), dim, 2)
        row = {
            "case": f"{kernel}, head size {dim}",
            "tile": asdict(tile),
            "shipped": tile == (getattr(shipped, kernel) or shipped.dkv),
        }
        try:
            results.add(
                **row,
                seconds=quantiles(try_tiles(dim, replace(shipped, **{kernel: tile}), kernel, options.smoke)),
            )
        except OutOfResources as error:
            results.add(**row, skipped=str(error))


if __name__ == "__main__":
    main()
