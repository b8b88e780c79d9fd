"""When offloaded checkpoints travel, and in which blocks."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support.attention import DEVICE
from vlkernels.runtime import offload
from vlkernels.runtime.offload import Offload, same_storage


class Copies(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default:
            self.log.append(args[1].nbytes)
        return function(*args, **(kwargs or {}))


def test_an_input_is_freed_a_layer_later_and_comes_back_a_layer_early(monkeypatch):
    monkeypatch.setattr(offload, "_BLOCK_BYTES", 64)
    log, inputs, first = [], [], torch.randn(5, 8, device=DEVICE, requires_grad=True)

    def layer(index, x):
        log.append(f"layer {index}")
        return x.sin()

    hidden, parking = first * 1, Offload(2)
    with Copies(log):
        for index in range(3):
            inputs.append(weakref.ref(hidden.untyped_storage()))
            with parking.saving(same_storage(hidden)):
                hidden = checkpoint(layer, index, hidden, use_reentrant=False)
        parking.settle()
        assert [storage() is None for storage in inputs] == [True, True, False]
        log.clear()
        hidden.sum().backward()
    blocks = [64, 64, 32]
    assert log == [*blocks, "layer 2", *blocks, "layer 1", "layer 0"]
    torch.testing.assert_close(first.grad, torch.autograd.grad(first.sin().sin().sin().sum(), first)[0])
