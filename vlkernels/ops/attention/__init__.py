"""The public attention call and its input checks."""

import math

import torch
from torch import Tensor

from vlkernels.layout.mask import Mask
from vlkernels.layout.transfers import usable_beside
from vlkernels.ops.attention.choice import TRITON_HEAD_SIZES
from vlkernels.ops.attention.registered import attention_forward
from vlkernels.ops.choice import check_backend_name

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None = None, backend: str = "auto") -> Tensor:
    """Softmax attention over a pack, differentiable in q, k and v.

    It is a registered op, so `torch.compile(fullgraph=True)`, fake tensors and `FlopCounterMode` work. There is no
    dropout or bias. Backward with `create_graph=True` raises, and so does forward-mode differentiation. A NaN in one
    sequence or completion does not reach the outputs of another.

    | Back end | Takes |
    |---|---|
    | `"triton"` | bf16, fp16, fp32; head sizes 16 to 256, with 72, 80, 128 and 256 tuned for sm_90 |
    | `"torch"` | The same dtypes, and fp64 on a CPU; head sizes to 256 |
    | `"cudnn"` | bf16, fp16 on cuDNN 9.15.1 or later; head sizes to 128, and 256 on sm_90 after cuDNN 9.22 |
    | `"flash"` | bf16, fp16 on CUDA; head sizes to 256 |

    Past sm_90, flash-attn 4 takes no head size from 129 to 255. flash-attn 3 takes none over 192 when it must be
    deterministic. For fp32 on CUDA, "torch" is PyTorch's memory-efficient kernel. On a CPU its backward of 16-bit
    inputs runs in fp32, because PyTorch's kernel would otherwise sum in 16 bits.

    With `TRITON_INTERPRET=1` set before Python starts, "triton" runs fp32 and fp16 CPU tensors. It refuses bf16, which
    Triton's interpreter computes wrongly.

    Args:
        q: [tokens, heads, dim]. Strided views are fine.
        k: [tokens, kv_heads, dim], where kv_heads divides heads.
        v: like k.
        mask: which keys each query sees.
        scale: multiplies the scores; 1 / sqrt(dim) if None.
        backend: "auto", "triton", "torch", "cudnn" or "flash". On a GPU, "auto" gives the bulk of a long pack to the
            fastest library kernel and the ragged rest to Triton. "triton" repeats bit for bit.

    Returns:
        [tokens, heads, dim], in q's dtype. Under autocast the inputs are first cast, as they are for PyTorch's SDPA.
    """
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a vlkernels.Mask, got {type(mask).__name__}; build one with Mask.causal(lengths)"
        )
    q, k, v, scale = checked_inputs(q, k, v, scale, backend)
    if q.shape[0] != mask.tokens:
        raise ValueError(
            f"the mask covers {mask.tokens} tokens, but q, k and v have {q.shape[0]}; "
            "build it from the lengths in this pack"
        )
    return attention_forward(q, k, v, usable_beside(mask._table, q), scale, backend)[0]


def checked_inputs(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, backend: str
) -> tuple[Tensor, Tensor, Tensor, float]:
    """The inputs as the ops take them: of one dtype, with a positive scale."""
    check_backend_name(backend)
    _check_shapes(q, k, v)
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}; move them to one device")
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype")
    if q.dtype not in _DTYPES and (q.dtype != torch.float64 or q.is_cuda or backend == "triton"):
        raise TypeError(
            f"attention takes bfloat16, float16 and float32, and float64 on the CPU's 'torch' back end; got {q.dtype}"
        )
    dim = q.shape[2]
    smallest = TRITON_HEAD_SIZES.start if backend == "triton" else 1
    if not smallest <= dim < TRITON_HEAD_SIZES.stop:
        raise ValueError(f"the {backend!r} back end takes head sizes {smallest} to {TRITON_HEAD_SIZES[-1]}, got {dim}")

    if scale is None:
        return q, k, v, dim**-0.5
    if not isinstance(scale, int | float):
        raise TypeError(f"scale must be a Python number or None, got {type(scale).__name__}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    if scale <= 0:  # kernels scale the row maximum and masked scores of -inf, which needs a positive factor
        return (q * 0, k, v, 1.0) if scale == 0 else (-q, k, v, -float(scale))
    return q, k, v, float(scale)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.ndim != 3:
            raise ValueError(
                f"{name} must be [tokens, heads, dim], got shape {tuple(tensor.shape)}; "
                "lay a batch's sequences end to end"
            )
    if k.shape != v.shape or q.shape[0] != k.shape[0] or q.shape[2] != k.shape[2]:
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; "
            "they need the same tokens and head size, and k and v the same heads"
        )
    if k.shape[1] == 0 or q.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"{q.shape[1]} query heads do not divide into {k.shape[1]} key-value heads; "
            "heads must be a positive multiple of kv_heads"
        )


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device in ("cpu", "cuda") and tensor.dtype in _DTYPES and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
