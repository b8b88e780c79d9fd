"""Stand-ins for the CUDA calls that Megatron makes, so that its real code runs on the CPU or on meta tensors."""

from contextlib import nullcontext
from functools import partialmethod, wraps
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros")


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, *args):
        return self

    wait_event = synchronize = record = record_event = wait = wait_stream


def install(device="cpu"):
    def placed(function):
        @wraps(function)
        def call(*args, pin_memory=False, **kwargs):
            return function(*args, **(kwargs | {"device": device} if _is_cuda(kwargs.get("device")) else kwargs))

        return call

    _device_constructors()  # cached, so that `with torch.device(...)` still knows the real functions
    for name in _FACTORIES:
        setattr(torch, name, placed(getattr(torch, name)))
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")  # the frameworks use TorchScript
    for kind in (torch.Tensor, torch.nn.Module):
        kind.to = _moving(placed(kind.to), device)
        kind.cuda = lambda self, *_, **__: self.to(device)
    cast = torch.Tensor.type  # the optimizers go by a parameter's type name
    torch.Tensor.type = lambda self, *args, **kwargs: (
        cast(self, *args, **kwargs) if args or kwargs else f"torch.cuda.{cast(self).rpartition('.')[2]}"
    )
    torch.Tensor.record_stream = lambda *_: None

    cuda = torch.cuda
    cuda.current_device = lambda: device
    cuda.Stream = cuda.Event = cuda.current_stream = _Stream
    cuda.stream = lambda _: nullcontext()
    cuda.get_rng_state, cuda.set_rng_state = torch.get_rng_state, lambda *_: None
    cuda.is_current_stream_capturing = lambda: False
    cuda.synchronize = cuda.set_device = cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *_, **__: None

    from megatron.core.dist_checkpointing.mapping import ShardedTensor
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    ShardedTensor.init_data = partialmethod(ShardedTensor.init_data, init_fn=torch.empty)
    rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device(device)})
    # Made now, because importing vLLM's CPU worker replaces the class of streams with one that records no events.
    token_dispatcher.MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = _Stream()
    token_dispatcher.maybe_move_tensor_to_cpu = lambda x, as_numpy=False, **_: (
        x.numpy() if as_numpy and torch.is_tensor(x) else x
    )
    random.CudaRNGStatesTracker.fork = lambda *_, **__: nullcontext()
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *_, **__: None


def _moving(to, device):
    def move(self, *args, **kwargs):
        return to(self, *([device, *args[1:]] if args and _is_cuda(args[0]) else args), **kwargs)

    return move


def _is_cuda(device):
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
