"""The way back from the rank that runs a row to its origin, which is the rank that verl would have given it to.

The driver notes three numbers for each row that it regroups: the origin, the row's index there, and its index now.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from tensordict import NonTensorStack, TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects, all_to_all_objects

T = TypeVar("T")
ORIGINS = "vlkernels_origins"
MODEL_INPUTS = ("multi_modal_inputs", "multi_modal_data", "mm_processor_output", "position_ids", ORIGINS)


def origins_of(order: Sequence[int], ranks: int) -> Tensor:
    """Make the [rows, 3] column `ORIGINS` for a batch whose row i was row `order[i]` of verl's own order."""
    rows, per_rank = torch.tensor(order), len(order) // ranks
    return torch.stack([rows // per_rank, rows % per_rank, torch.arange(len(rows)) % per_rank], 1)


class Origins:
    """Moves a value for each row of a mini-batch to the row's origin, and back. The ranks of `comm` call together."""

    def __init__(self, data: TensorDict, comm: Communicator) -> None:
        self._data, self._comm = data, comm
        columns = [row.tolist() for row in data[ORIGINS].unbind()]
        self._ranks = [rank for rank, _, _ in columns]
        senders = self._send([(index, comm.rank, row) for row, (_, index, _) in enumerate(columns)], self._ranks)
        arrivals = {index: arrival for arrival, (index, _, _) in enumerate(senders)}
        # verl picks a mini-batch's rows by index, so without us this one would hold the rows that had these indexes.
        self._order = [arrivals[index] for _, _, index in columns]
        self._senders = [senders[arrival][1:] for arrival in self._order]

    def to_origin(self, values: Sequence[T]) -> list[T]:
        """Take a value for each row that runs here, and return one for each row of `stock_batch`."""
        arrived = self._send(values, self._ranks)
        return [arrived[arrival] for arrival in self._order]

    def from_origin(self, values: Sequence[T]) -> list[T]:
        """Undo `to_origin`."""
        ranks, rows = zip(*self._senders, strict=True)
        arrived = dict(self._send(list(zip(rows, values, strict=True)), ranks))
        return [arrived[row] for row in range(len(arrived))]

    def stock_batch(self) -> TensorDict:
        """Collect the mini-batch that this rank would have without us, less what only the model reads."""
        data = self._data.exclude(*MODEL_INPUTS)
        # TensorDict may fold equal rows into one value, as it does with the ids of a rank that has one group.
        mine = [name for name, value in data.items() if isinstance(value, Tensor | NonTensorStack) or name == "uid"]
        names = sorted(set(chain(*all_gather_objects(mine, self._comm))))
        here = {name: _rows_of(data, name) for name in names}
        rows = self.to_origin([{name: here[name][row] for name in names} for row in range(len(data))])
        columns = {name: _joined([row[name] for row in rows], data.get(name)) for name in names}
        return tu.get_tensordict(columns).update(data.exclude(*names))

    def _send(self, values: Sequence[T], ranks: Sequence[int]) -> list[T]:
        payloads: list[list[T]] = [[] for _ in range(self._comm.size)]
        for rank, value in zip(ranks, values, strict=True):
            payloads[rank].append(value)
        return list(chain(*all_to_all_objects(payloads, self._comm)))


def _rows_of(data: TensorDict, name: str) -> list[Any]:
    """Split a column into rows. Tensors are copied, since a view would be pickled with all of its storage."""
    if isinstance(column := data.get(name), Tensor):
        return [row.to("cpu", copy=True) for row in column.unbind()]
    return column.tolist() if isinstance(column, NonTensorStack) else [column.data] * len(data)


def _joined(rows: Sequence[Any], like: object) -> Tensor | list[Any]:
    if not isinstance(like, Tensor):
        return list(rows)
    if like.is_nested:
        return tu.nested_tensor_from_tensor_list(list(rows), like._ragged_idx)  # type: ignore[attr-defined]
    return torch.stack(list(rows))
