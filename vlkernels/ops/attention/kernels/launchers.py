"""The "triton" back end: launches our own flash attention kernels."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vlkernels.layout.spans import Ints, spans_from_bytes
from vlkernels.ops.attention.backend import Triple, zero_gradient
from vlkernels.ops.attention.kernels.backward import attention_delta_kernel, attention_dkv_kernel, attention_dq_kernel
from vlkernels.ops.attention.kernels.forward import attention_fwd_kernel
from vlkernels.ops.attention.kernels.split_tile import split_head
from vlkernels.ops.attention.kernels.tiles import Tile, Tiles, tiles_for
from vlkernels.ops.attention.schedule import key_schedule, query_schedule
from vlkernels.ops.launching import architecture, on_device_of

_DELTA_ROWS = 32


@dataclass(frozen=True)
class TritonBackend:
    atomic: bool = False  # the five-product backward, whose last bits differ between runs
    tiles: Tiles | None = None  # None: the architecture's

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, spans: bytes, scale: float, into: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        out, lse = into or (q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32))
        with on_device_of(q):
            shared = _shared_arguments(q, k, v, scale) | {"lse_ptr": lse, "ACCUMULATE": into is not None}
            _launch_over_queries(attention_fwd_kernel, self._tiles(q).forward, spans, out_ptr=out, **shared)
        return out, lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        spans: bytes,
        scale: float,
        into: Triple | None = None,
    ) -> Triple:
        new_dq = zero_gradient if self.atomic else _empty
        dq, dk, dv = into or (new_dq(q), _empty(k), _empty(v))
        with on_device_of(q):
            tiles = self._tiles(q)
            shared = _shared_arguments(q, k, v, scale) | {
                "lse_ptr": lse.contiguous(),
                "dout_ptr": dout.contiguous(),
                "delta_ptr": lse.new_empty(lse.shape),
                "ACCUMULATE": into is not None,
            }
            if self.atomic:
                _launch_delta(spans, out.contiguous(), shared)
                _launch_over_keys(tiles.dqkv or tiles.dkv, spans, dq_ptr=dq, dk_ptr=dk, dv_ptr=dv, **shared)
            else:
                _launch_over_queries(
                    attention_dq_kernel, tiles.dq, spans, out_ptr=out.contiguous(), dq_ptr=dq, **shared
                )
                _launch_over_keys(tiles.dkv, spans, dq_ptr=None, dk_ptr=dk, dv_ptr=None if tiles.dv else dv, **shared)
                if tiles.dv:
                    _launch_over_keys(tiles.dv, spans, dq_ptr=None, dk_ptr=None, dv_ptr=dv, **shared)
        return into or (dq.to(q.dtype), dk, dv)

    def _tiles(self, q: Tensor) -> Tiles:
        return self.tiles or tiles_for(architecture(), q.shape[-1], q.element_size())


def _empty(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _launch_over_queries(kernel: Any, tile: Tile, spans: bytes, **arguments: Any) -> None:
    device = arguments["q_ptr"].device
    tiles, ranges = _query_tiles(spans, arguments["queries"], tile.queries, arguments["ACCUMULATE"], device)
    grid = (len(tiles) * arguments["GROUP"], arguments["HEADS"] // arguments["GROUP"])
    kernel[grid](
        tiles=tiles,
        ranges=ranges,
        **arguments,
        **_descriptors(arguments, ("k", "v"), tile.keys, tile.tma),
        **_tile_arguments(tile),
    )


def _launch_over_keys(tile: Tile, spans: bytes, **arguments: Any) -> None:
    tiles = _key_tiles(spans, tile.keys, arguments["ACCUMULATE"], arguments["q_ptr"].device)
    attention_dkv_kernel[len(tiles), arguments["HEADS"] // arguments["GROUP"]](
        tiles=tiles,
        **arguments,
        **_descriptors(arguments, ("q", "dout"), tile.queries, tile.tma),
        **_tile_arguments(tile),
    )


def _launch_delta(spans: bytes, out: Tensor, shared: dict[str, Any]) -> None:
    tiles, _ = _query_tiles(spans, len(out), _DELTA_ROWS, True, out.device)
    arguments = {name: shared[name] for name in ("dout_ptr", "delta_ptr", "queries", "HEADS", "DIM", "MAIN", "TAIL")}
    attention_delta_kernel[len(tiles), out.shape[1]](out_ptr=out, tiles=tiles, BLOCK_M=_DELTA_ROWS, **arguments)


def _descriptors(arguments: dict[str, Any], names: tuple[str, str], rows: int, wanted: bool) -> dict[str, Any]:
    def describe(tensor: Tensor) -> TensorDescriptor | None:
        strides = [stride * tensor.element_size() for stride in tensor.stride()[:2]]
        if not wanted or not tensor.numel() or 0 in strides or any(x % 16 for x in (tensor.data_ptr(), *strides)):
            return None
        return TensorDescriptor.from_tensor(tensor, [rows, 1, tensor.shape[2]])

    return {f"{name}_tma": describe(arguments[f"{name}_ptr"]) for name in names}


def _tile_arguments(tile: Tile) -> dict[str, int]:
    return {"BLOCK_M": tile.queries, "BLOCK_N": tile.keys, "num_warps": tile.warps, "num_stages": tile.stages}


def _shared_arguments(q: Tensor, k: Tensor, v: Tensor, scale: float) -> dict[str, Any]:
    """Nothing that the kernels specialise on depends on a length.

    Token strides are constants. A head stride can grow with the length, so it is passed at run time, in steps of
    STEP elements: that tells the compiler it may use 16-byte loads at a head size of 72.
    """
    queries, heads, dim = q.shape
    main, tail = split_head(dim)
    step = math.gcd(dim, 8)
    arguments: dict[str, Any] = {
        "scale": scale,
        "queries": queries,
        "STEP": step,
        "DIM": dim,
        "MAIN": main,
        "TAIL": tail,
    }
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if tensor.stride(2) != 1 or tensor.stride(1) % step:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        arguments[f"{name}_ptr"] = tensor
        arguments[f"{name}_head_step"] = tensor.stride(1) // step
        arguments[f"{name.upper()}_STRIDE"] = tensor.stride(0)
    return arguments | {"HEADS": heads, "GROUP": heads // k.shape[1]}


@lru_cache(maxsize=256)
def _query_tiles(
    spans: bytes, queries: int, tile_rows: int, only_busy: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A tile that sees nothing must still be written, unless the results are accumulated."""
    schedule = query_schedule(spans_from_bytes(spans), queries, tile_rows)
    tiles = schedule.tiles[schedule.tiles[:, 3] > schedule.tiles[:, 2]] if only_busy else schedule.tiles
    return _upload(tiles, device), _upload(schedule.ranges, device)


@lru_cache(maxsize=256)
def _key_tiles(spans: bytes, tile_rows: int, only_busy: bool, device: torch.device) -> Tensor:
    tiles = key_schedule(spans_from_bytes(spans), tile_rows)
    return _upload(tiles[tiles[:, 3] > tiles[:, 2]] if only_busy else tiles, device)


def _upload(table: Ints, device: torch.device) -> Tensor:
    return torch.from_numpy(table).to(torch.int32).contiguous().to(device)
