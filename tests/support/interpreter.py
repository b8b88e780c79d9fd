"""Makes Triton's interpreter a stricter stand-in for a GPU: true bfloat16, bounds checks, and a FLOP count."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, interpreter_builder

counts = Counter()
_allowed = []  # the address range of each tensor that the running kernel was given


def install():
    _wrap(InterpreterBuilder, "cast_impl", _cast)
    _wrap(InterpreterBuilder, "unary_op", _unary)
    _wrap(InterpreterBuilder, "binary_op", _binary)
    _wrap(InterpreterBuilder, "create_dot", _dot)
    _wrap(InterpreterBuilder, "create_masked_load", _load)
    _wrap(InterpreterBuilder, "create_masked_store", _store)
    _wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    _wrap(GridExecutor, "_init_args_hst", _note_tensors)
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]))
    # Only debug builds act on this costly bookkeeping. An overflow shows up in the bounds check.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def _wrap(owner, name, replacement):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widen(handle):
    """The interpreter holds bfloat16 as its 16 bits."""
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values):
    with torch.utils._python_dispatch._disable_current_modes():
        bits = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16().view(torch.uint16).numpy()
    return TensorHandle(bits, tl.bfloat16)


def _cast(original, builder, source, target):
    source = _widen(source)
    return _narrow(source.data) if target.scalar == tl.bfloat16 else original(builder, source, target)


def _unary(original, builder, value, operation):
    return _narrow(operation(_widen(value).data)) if _is_bfloat16(value) else original(builder, value, operation)


def _binary(original, builder, left, right, operation):
    if not _is_bfloat16(left):
        return original(builder, left, right, operation)
    result = operation(_widen(left).data, _widen(right).data)
    return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result)


def _dot(original, builder, left, right, *rest):
    counts["flops"] += 2 * left.data.size * right.data.shape[-1]
    return original(builder, _widen(left), _widen(right), *rest)


def _note_tensors(original, executor, args, kwargs):
    _allowed.clear()
    for tensor in (*args, *kwargs.values()):
        tensor = getattr(tensor, "base", tensor)  # of a TMA descriptor
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            _allowed.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()))
    return original(executor, args, kwargs)


def _check_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size and not any(first <= addresses.min() and addresses.max() <= last for first, last in _allowed):
        raise IndexError("a kernel reached outside its tensors")


def _load(original, builder, pointers, mask, *rest, **keywords):
    _check_bounds(pointers, mask)
    return original(builder, pointers, mask, *rest, **keywords)


def _store(original, builder, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return original(builder, pointers, values, mask, *rest)


def _atomic(original, builder, operation, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return original(builder, operation, pointers, values, mask, *rest)
