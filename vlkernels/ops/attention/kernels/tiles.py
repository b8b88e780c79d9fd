"""Tile sizes of the attention kernels, by architecture, precision and head size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False  # for the tiles that the inner loop streams; needs Hopper and a head size that is a power of two


@dataclass(frozen=True)
class Tiles:
    forward: Tile
    dq: Tile
    dkv: Tile
    dqkv: Tile | None = None  # of the five-product backward, where it differs from `dkv`
    dv: Tile | None = None  # where dV gets a launch of its own, and `dkv` serves dK alone


# (architecture, head size), for 16-bit inputs. CI holds these to wgmma and to no spills.
TUNED = {
    (90, 72): Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3), Tile(64, 64, 8, 2)),
    (90, 80): Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3), Tile(64, 64, 8, 2)),
    (90, 128): Tiles(Tile(128, 128, 8, 3, tma=True), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
    (90, 256): Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(32, 128, 8, 3), dv=Tile(32, 128, 8, 3)),
}

# By the bytes in one head's row. These fit the 99 KiB of shared memory of the smallest supported GPUs.
_GENERAL = {
    128: Tiles(Tile(128, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    512: Tiles(Tile(64, 32, 8, 2), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}

# fp32 products run on the ordinary cores, unrolled, so larger tiles only add spills and compile time.
_FP32 = {
    256: Tiles(Tile(64, 32, 8, 2), Tile(64, 32, 8, 2), Tile(32, 64, 8, 2)),
    512: Tiles(Tile(32, 32, 8, 1), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
    1024: Tiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}


def tiles_for(architecture: int, dim: int, element_bytes: int) -> Tiles:
    if element_bytes == 2 and (architecture, dim) in TUNED:
        return TUNED[architecture, dim]
    table = _GENERAL if element_bytes == 2 else _FP32
    return next(tiles for row_bytes, tiles in table.items() if dim * element_bytes <= row_bytes)
