"""Records what a rank communicates, and replays all ranks' records under NCCL's rules, which gloo does not enforce."""

from collections import deque
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass
class Call:
    """A collective, or a batch of sends and receives. Ranks are global."""

    group: tuple
    name: str
    tensors: list = field(default_factory=list)  # a collective's (elements, dtype)
    messages: list = field(default_factory=list)  # a batch's (source, destination, elements, dtype, tag)


class Recorder(TorchDispatchMode):
    """Sees every call that reaches a process group, DDP's and FSDP's too. `order` interleaves them with attention."""

    def __init__(self):
        super().__init__()
        self.calls, self.order, self._batch = [], [], None

    def __enter__(self):
        self._original = dist.batch_isend_irecv
        dist.batch_isend_irecv = self._batched
        return super().__enter__()

    def __exit__(self, *details):
        dist.batch_isend_irecv = self._original
        return super().__exit__(*details)

    def _batched(self, operations):
        self._batch = Call(tuple(dist.get_process_group_ranks(operations[0].group)), "batch")
        self.calls.append(self._batch)
        self.order.append("post")
        try:
            return self._original(operations)
        finally:
            self._batch = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = function._opname
        if function.namespace == "vlkernels" and name.startswith("attention"):
            self.order.append("compute")
        if function.namespace == "c10d":
            process_group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            group = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(process_group)))
            tensors = [(x.numel(), str(x.dtype)) for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            if name in ("scatter_", "gather_"):  # only the root has the list
                tensors = tensors[:1]
            if name == "alltoall_base_":  # its parts are uneven
                tensors = []
            if name in ("send", "recv_"):
                if self._batch is None:
                    self.calls.append(Call(group, "unbatched"))
                ends = (dist.get_rank(), group[args[2]])
                self.calls[-1].messages.append((*(ends if name == "send" else ends[::-1]), *tensors[0], args[3]))
            else:
                self.calls.append(Call(group, name, tensors))
        return function(*args, **(kwargs or {}))


def check_nccl_rules(calls_by_rank):
    """Run each rank's calls strictly in order. A call ends only when every rank that it involves has reached it."""
    for rank, calls in enumerate(calls_by_rank):
        for call in calls:
            assert call.name != "unbatched", f"rank {rank} sends or receives outside a batch"
            for source, destination, elements, _, tag in call.messages:
                assert elements, f"rank {rank} has an empty message"
                assert tag == 0, f"rank {rank} uses a tag"
                assert source != destination, f"rank {rank} sends to itself"

    queues = [deque(Call(c.group, c.name, c.tensors, list(c.messages)) for c in calls) for calls in calls_by_rank]
    opened = set()

    def waiting_in(rank, call):
        return queues[rank] and (queues[rank][0].group, queues[rank][0].name) == (call.group, call.name)

    def advance(rank):
        call = queues[rank][0]
        if call.name != "batch" or call.group not in opened:  # a group's first call needs all its ranks
            if not all(waiting_in(member, call) for member in call.group):
                return False
            opened.add(call.group)
            if call.name != "batch":
                others = [queues[member].popleft().tensors for member in call.group]
                assert all(other == call.tensors for other in others), f"{call.name} differs between ranks: {others}"
                return True
        for message in call.messages:
            peer = message[0] + message[1] - rank
            if waiting_in(peer, call) and (theirs := [m for m in queues[peer][0].messages if m[:2] == message[:2]]):
                assert theirs[0] == message, f"a message differs at its two ends: {message} and {theirs[0]}"
                for end in (rank, peer):
                    queues[end][0].messages.remove(message)
                    if not queues[end][0].messages:
                        queues[end].popleft()
                return True
        return False

    while any(queues):
        progress = any(queues[rank] and advance(rank) for rank in range(len(queues)))
        assert progress, f"NCCL would hang with the ranks at {[queue[0] if queue else None for queue in queues]}"
