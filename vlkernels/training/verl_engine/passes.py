"""One call of an engine's `forward_backward_batch`: from the log-probs of packs to verl's losses and results."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id

from vlkernels.training.gradient_cache import surrogate
from vlkernels.training.logprobs import score
from vlkernels.training.packs import Plan, RowPack, Scores
from vlkernels.training.verl_engine.origins import MODEL_INPUTS, Origins
from vlkernels.training.verl_engine.rows import ScoredTokens, model_output

Result = dict[str, Any]  # a micro-batch's entry in verl's results
Loss = Callable[[dict[str, Tensor], TensorDict], tuple[Tensor, Result]]  # of its model output and its data


class MicroBatches(NamedTuple):
    """What verl's `prepare_micro_batches` returns."""

    data: list[TensorDict]
    indices: list[list[int]] | None  # None if they are consecutive

    @property
    def rows(self) -> list[list[int]]:
        return self.indices or [list(range(*ends)) for ends in pairwise(accumulate(map(len, self.data), initial=0))]


class Pass:
    """Calls the loss on each micro-batch of this rank's rows."""

    def __init__(self, data: TensorDict, plan: Plan, micro_batches: MicroBatches, learns: bool) -> None:
        self.plan, self.remaining, self.indices = plan, iter(plan.packs), micro_batches.indices
        self._micro_batches, self._rows = micro_batches.data, micro_batches.rows
        self._layouts = [ScoredTokens(sample.length, sample.scored) for sample in plan.samples]
        self.temperature = float(tu.get(data, "temperature"))
        self.entropy = bool(tu.get(data, "calculate_entropy"))
        self._keeps_output = not learns or tu.get(data, "return_model_output")
        self._learns = learns
        self._scores: dict[int, Tensor] = {}  # by row, where they are measured at the end
        self._results: dict[int, Result] = {}  # by micro-batch

    def score(self, model: nn.Module, pack: RowPack) -> Tensor:
        return score(model, pack, self.temperature, self.entropy)

    def loss(self, pack: RowPack, output: Tensor, loss: Loss) -> Tensor:
        if self._learns:
            return pack.loss(output, lambda index, scores: self._micro_batch_loss(index, scores, loss))
        self._scores.update(pack.by_row(output))
        if pack is self.plan.packs[-1]:  # without gradients, packs need not follow the micro-batches
            self.measure(self._all_scores(), loss)
        return output.new_zeros(())

    def measure(self, scores: Scores, loss: Loss) -> None:
        """Fill the results from the log-probs of all this rank's rows, for no gradient."""
        for index, rows in enumerate(self._rows):
            self._micro_batch_loss(index, Scores([scores.rows[row] for row in rows]), loss)

    def results(self) -> list[Result]:
        return [self._results[index] for index in range(len(self._rows))]

    def _all_scores(self) -> Scores:
        return Scores([self._scores[row] for row in range(len(self._layouts))])

    def _micro_batch_loss(self, index: int, scores: Scores, loss: Loss) -> Tensor:
        output = model_output([self._layouts[row] for row in self._rows[index]], scores)
        value = self._call(loss, index, output)
        self._keep(index, output)
        return value

    def _call(self, loss: Loss, index: int, output: dict[str, Tensor]) -> Tensor:
        data = self._micro_batches[index].exclude("multi_modal_inputs").to(get_device_id())
        tu.assign_non_tensor(data, num_micro_batch=len(self.plan.packs))  # by which Megatron's schedule divides
        value, result = loss(output, data)
        self._results[index] = result | {"model_output": {}}
        return value

    def _keep(self, index: int, output: dict[str, Tensor]) -> None:
        if self._keeps_output:
            self._results[index]["model_output"] = {name: part.detach() for name, part in output.items()}


class PassAtOrigins(Pass):
    """An update whose loss depends on which rows meet in a micro-batch, after the driver has regrouped them.

    The log-probs go to the ranks that verl would have given the rows to. There the loss runs on verl's own
    micro-batches, and its gradients come back. The plan has all the rank's rows as one micro-batch, so that gradient
    caching gives them all to the loss at once.
    """

    def __init__(self, data: TensorDict, plan: Plan, stock_micro_batches: MicroBatches, origins: Origins) -> None:
        super().__init__(data, plan, stock_micro_batches, learns=True)
        self._origins, self.indices = origins, [list(range(len(data)))]

    def loss(self, pack: RowPack, output: Tensor, loss: Loss) -> Tensor:
        return pack.loss(output, lambda _, scores: self._loss_at_origins(scores, loss))

    def measure(self, scores: Scores, loss: Loss) -> None:
        self._call_at_origins(scores, loss)

    def _loss_at_origins(self, scores: Scores, loss: Loss) -> Tensor:
        """Return a zero whose gradient for this rank's log-probs is that of all ranks' losses."""
        leaves, values = self._call_at_origins(scores, loss)
        gradients = self._origins.from_origin(_on_cpu(torch.autograd.grad(values, leaves)))
        return surrogate(scores.rows, gradients)

    def _call_at_origins(self, scores: Scores, loss: Loss) -> tuple[list[Tensor], list[Tensor]]:
        """Return the log-probs of the rows whose origin is this rank, and the loss of each of its micro-batches."""
        device, copies = scores.rows[0].device, _on_cpu(scores.rows)
        layouts, arrived = zip(*self._origins.to_origin(list(zip(self._layouts, copies, strict=True))), strict=True)
        leaves, values = [row.to(device).requires_grad_() for row in arrived], []
        for index, rows in enumerate(self._rows):
            output = model_output([layouts[row] for row in rows], Scores([leaves[row] for row in rows]))
            values.append(self._call(loss, index, output))
        if self._keeps_output:
            self._keep(0, model_output(self._layouts, scores))
        return leaves, values


class PassByRows(Pass):
    """An update whose loss is a weighted sum of the losses that its rows would have alone.

    No row then waits for another's log-probs, so none runs twice, however verl's micro-batches mix the groups. The plan
    has each row as a micro-batch. The metrics come at the end from `stock`, which has verl's own micro-batches.
    """

    _loss: Loss

    def __init__(self, data: TensorDict, plan: Plan, weights: Sequence[float], stock: Pass) -> None:
        rows = tu.chunk_tensordict(data.exclude(*MODEL_INPUTS), len(data))
        super().__init__(data, plan, MicroBatches(list(rows), None), learns=True)
        self._weights, self._stock, self.indices = weights, stock, stock.indices

    def results(self) -> list[Result]:
        with torch.no_grad():
            self._stock.measure(self._all_scores(), self._loss)
        return self._stock.results()

    def _micro_batch_loss(self, index: int, scores: Scores, loss: Loss) -> Tensor:
        self._scores[index], self._loss = scores.rows[0].detach(), loss
        return self._weights[index] * self._call(loss, index, model_output([self._layouts[index]], scores))


def _on_cpu(rows: Sequence[Tensor]) -> list[Tensor]:
    """Copy all the rows in one transfer, and give each a storage of its own to be pickled with."""
    return [row.clone() for row in torch.cat(list(rows)).detach().cpu().split([len(row) for row in rows])]
