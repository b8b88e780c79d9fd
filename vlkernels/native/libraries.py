"""Loading and calling the C libraries."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class PackJob(ctypes.Structure):
    """Mirrors csrc/pack_frames.h."""

    _fields_ = (
        ("frames", ctypes.c_void_p),
        ("rows", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 3),
        ("strides", ctypes.c_int64 * 3),
        ("mean", ctypes.c_float * 3),
        ("deviation", ctypes.c_float * 3),
        ("dtype", ctypes.c_int32),
        ("side", ctypes.c_int32),
    )


@cache
def library_for(device_type: str) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(Path(__file__).with_name(f"libpack_{device_type}.so")))
    except OSError:
        return None
    return library if hasattr(library, f"vlk_pack_patches_{device_type}") else None  # or other sources built it


def pack_frames_into(
    rows: Tensor, frames: Tensor, mean: Sequence[float], deviation: Sequence[float], side: int
) -> None:
    library = library_for(frames.device.type)
    assert library is not None
    frames = frames if frames.stride(3) == 1 else frames.contiguous()
    sizes = (frames.shape[0], *frames.shape[2:])
    job = PackJob(
        frames.data_ptr(),
        rows.data_ptr(),
        sizes,
        frames.stride()[:3],
        (*mean,),
        (*deviation,),
        DTYPES.index(rows.dtype),
        side,
    )
    if not frames.is_cuda:
        library.vlk_pack_patches_cpu(ctypes.byref(job), torch.get_num_threads())
        return
    launch = library.vlk_pack_patches_cuda
    launch.restype = ctypes.c_char_p
    with torch.cuda.device(frames.device):
        error = launch(ctypes.byref(job), frames.device.index, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    if error:  # most often a build by a newer nvcc than the driver knows
        raise RuntimeError(error.decode())
