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
from vlkernels.training.verl_engine.origins import Origins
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
        self._scores: dict[int, Tensor] = {}  # by row, in a pass without gradients
        self._results: dict[int, Result] = {}  # by micro-batch

    def score(self, model: nn.Module, pack: RowPack) -> Tensor:
        return score(model, pack, self.temperature, self.entropy)

    def loss(self, pack: RowPack, output: Tensor, loss: Loss) -> Tensor:
        if self._learns:
            return pack.loss(output, lambda index, scores: self._micro_batch_loss(index, scores, loss))
        self._scores.update(pack.by_row(output))
        if pack is self.plan.packs[-1]:  # without gradients, packs need not follow the micro-batches
            for index, rows in enumerate(self._rows):
                self._micro_batch_loss(index, Scores([self._scores[row] for row in rows]), loss)
        return output.new_zeros(())

    def results(self) -> list[Result]:
        return [self._results[index] for index in range(len(self._rows))]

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

    def _loss_at_origins(self, scores: Scores, loss: Loss) -> Tensor:
        """Return a zero whose gradient for this rank's log-probs is that of all ranks' losses."""
        device, copies = scores.rows[0].device, _on_cpu(scores.rows)
        layouts, arrived = zip(*self._origins.to_origin(list(zip(self._layouts, copies, strict=True))), strict=True)
        leaves = [row.to(device).requires_grad_() for row in arrived]
        for index, rows in enumerate(self._rows):
            output = model_output([layouts[row] for row in rows], Scores([leaves[row] for row in rows]))
            self._call(loss, index, output).backward()
        gradients = self._origins.from_origin(_on_cpu([leaf.grad for leaf in leaves]))
        if self._keeps_output:
            self._keep(0, model_output(self._layouts, scores))
        return surrogate(scores.rows, gradients)


def _on_cpu(rows: Sequence[Tensor]) -> list[Tensor]:
    """Copy all the rows in one transfer, and give each a storage of its own to be pickled with."""
    return [row.clone() for row in torch.cat(list(rows)).detach().cpu().split([len(row) for row in rows])]
