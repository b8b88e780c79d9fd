"""When offloaded checkpoints travel, and in which blocks."""

import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from instruments.fake_gpu import fake_h100
from tests.support.attention import DEVICE
from tests.support.fake_gpu import fake_memory
from vlkernels.memory.checkpoint_levels import CheckpointedLayers, LayerBytes, PackBytes
from vlkernels.runtime import checkpoint_policy, offload
from vlkernels.runtime.checkpoint_policy import Budget
from vlkernels.runtime.offload import Offload, same_storage

GIB = 2**30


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


class Machine:
    """CPU memory under PyTorch's pinned allocator, which keeps freed blocks until its cache is emptied."""

    def __init__(self, memory, ranks):
        self.memory, self.ranks, self.pinned, self.active, self.released = memory, ranks, 0, 0, 0

    def empty(self, *args, pin_memory=False, stock=torch.empty, **kwargs):
        block = stock(*args, **kwargs)
        if pin_memory:
            self.active += block.nbytes
            self.pinned = max(self.pinned, self.active)
            weakref.finalize(block, lambda size: setattr(self, "active", self.active - size), block.nbytes)
        return block

    def empty_cache(self):
        self.released, self.pinned = self.released + self.pinned - self.active, self.active

    def available(self):
        return self.memory - self.ranks * self.pinned


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.filterwarnings("ignore:vlkernels. a pack may need")
def test_every_step_offloads_as_much_as_the_first(ranks, monkeypatch):
    machine, sizes = Machine(ranks * 12 * GIB, ranks), PackBytes([LayerBytes(GIB, GIB, 9 * GIB)] * 10, GIB, GIB)
    fake_memory(monkeypatch, free=5)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(checkpoint_policy, "available_cpu_bytes", machine.available)
    monkeypatch.setattr(torch, "empty", machine.empty)
    monkeypatch.setattr(torch.cuda, "host_memory_stats", lambda: {"allocated_bytes.freed": machine.released})
    monkeypatch.setattr(offload, "_BLOCK_BYTES", GIB // 2)
    monkeypatch.setattr(offload, "has_values", lambda _: True)
    monkeypatch.setattr(offload._Offloaded, "_copy", lambda *_: None)
    weight = torch.ones(1)

    def layers_to_offload():
        return CheckpointedLayers.at(Budget.of("auto", weight, torch.device("cuda")).level_for(sizes), 10).offloaded

    def forward():
        hooks = Offload(layers_to_offload()).saving(lambda _: True)
        return [hooks.pack_hook(torch.empty(GIB // 4, device="cuda")) for _ in range(10)]

    with fake_h100(), mock.patch.dict(vars(offload.pinned_cache)):
        for _ in range(3):
            saved = forward()
            assert (machine.active, machine.pinned) == (6 * GIB, 6 * GIB)
            assert layers_to_offload() == 3  # for a second pack, while the first holds its blocks
            del saved
            assert layers_to_offload() == 6
        machine.empty_cache()
        assert layers_to_offload() == 6
