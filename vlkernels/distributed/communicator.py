"""A process group, and the one way in which tensors move within it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from vlkernels.ops.derivatives import first_order
from vlkernels.ops.dtypes import sum_dtype

GroupOrMesh: TypeAlias = dist.ProcessGroup | DeviceMesh


class Transfer:
    """Sends and receives in flight. It keeps their tensors alive until `wait`."""

    def __init__(self, operations: list[dist.P2POp]) -> None:
        self._operations = operations
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> None:
        for request in self._requests:
            request.wait()
        self._operations, self._requests = [], []


class Communicator:
    """A process group, this rank's place in it, and batched sends and receives."""

    def __init__(self, group: GroupOrMesh | None) -> None:
        """`group` is a process group, a one-dimensional DeviceMesh, or None for the default group."""
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError(
                "context parallelism needs torch.distributed; start with torchrun and call init_process_group first"
            )
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"the mesh has {group.ndim} dimensions; pass the context one, such as mesh['cp']")
            group = group.get_group()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"expected a process group that this rank belongs to, got {group!r}")
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def __deepcopy__(self, memo: dict[int, object]) -> "Communicator":
        return self  # a copied model, such as a reference policy, runs on the same ranks

    @property
    def backends(self) -> dict[str, str]:
        """Return the backends by device type. `get_backend` says "undefined" of a group that named none."""
        registered = getattr(self.group, "group", self.group)  # slime wraps its groups, and this call sees the wrapper
        return dict(pair.split(":") for pair in dist.get_backend_config(registered).split(","))

    @property
    def device(self) -> torch.device:
        """Return where CPU data goes for a collective: the accelerator if it has its own backend, else the CPU.

        So "cpu:gloo,cuda:nccl" gives the GPU. NCCL needs a collective of the whole group before any batch of sends
        that some rank sits out, and one over gloo would not count.
        """
        backends = self.backends
        for kind, backend in backends.items():
            if backend != backends.get("cpu"):
                return self.group.bound_device_id or torch.device(kind)
        return torch.device("cpu")

    def post(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """Start at most one message to and from each peer, by NCCL's rules: one batch, no tags, nothing empty."""
        return Transfer(
            [
                dist.P2POp(operation, tensor, dist.get_global_rank(self.group, peer), self.group)
                for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
                for peer, tensor in messages.items()
                if tensor.numel()
            ]
        )

    def swap(self, parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        """Send `parts[r]` to rank r, and return the `counts[r]` rows that each rank r sent here, in rank order."""
        received = parts[0].new_empty((sum(counts), *parts[0].shape[1:]))
        sends, receives = dict(enumerate(parts)), dict(enumerate(received.split(list(counts))))
        own, own_place = sends.pop(self.rank), receives.pop(self.rank)
        transfer = self.post(sends, receives)
        own_place.copy_(own)
        transfer.wait()
        return received


def exchange_rows(
    rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], comm: Communicator
) -> Tensor:
    """Run an uneven, differentiable all-to-all along the first dimension."""
    return _ExchangeRows.apply(rows, list(send_counts), list(receive_counts), comm)


def gather_rows(rows: Tensor, counts: Sequence[int], comm: Communicator) -> Tensor:
    """Run an uneven, differentiable all-gather.

    A row's gradient is the sum over all ranks' losses. So the mean of the ranks' parameter gradients, which is what
    DDP and FSDP compute, is the gradient of the mean loss.
    """
    return _GatherRows.apply(rows, list(counts), comm)


def gather_for_one_loss(rows: Tensor, counts: Sequence[int], comm: Communicator) -> Tensor:
    """All-gather for a loss that every rank computes alike, as in Megatron. Backward sends nothing."""
    parts = list(comm.swap([rows.detach().contiguous()] * comm.size, counts).split(list(counts)))
    parts[comm.rank] = rows
    return torch.cat(parts)


class _ExchangeRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send_counts: list[int], receive_counts: list[int], comm: Communicator
    ) -> Tensor:
        ctx.reverse = receive_counts, send_counts, comm
        return comm.swap(rows.contiguous().split(send_counts), receive_counts)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _ExchangeRows.apply(grad, *ctx.reverse), None, None, None


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], comm: Communicator) -> Tensor:
        ctx.counts, ctx.comm = counts, comm
        return comm.swap([rows.contiguous()] * comm.size, counts)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        comm, mine = ctx.comm, ctx.counts[ctx.comm.rank]
        shares = exchange_rows(grad, ctx.counts, [mine] * comm.size, comm).unflatten(0, (comm.size, mine))
        return shares.sum(0, dtype=sum_dtype(grad.dtype)).to(grad.dtype), None, None
