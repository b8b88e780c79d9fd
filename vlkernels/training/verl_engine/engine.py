"""What our FSDP2 and Megatron engines have in common.

verl's own `forward_backward_batch` still runs: it counts the tokens, cuts the micro-batches, drives the schedule and
joins the results. But its loop goes over packs, and each pack calls the loss once for each micro-batch in it. That
method has no hook, so two functions of its module are replaced while it runs.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from unittest import mock
from weakref import WeakSet

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import nn
from verl.utils import tensordict_utils as tu
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches

from vlkernels.backends.selection import backend_of
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.frameworks import environment
from vlkernels.frameworks.wrapping import Function
from vlkernels.models import architecture_of
from vlkernels.runtime.dropout import has_dropout
from vlkernels.runtime.tower_state import is_frozen
from vlkernels.training.balancing import NO_LIMITS, PackLimits
from vlkernels.training.cutting import cut_packs
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.packs import Plan
from vlkernels.training.store import SampleStore
from vlkernels.training.verl_engine import unsupported
from vlkernels.training.verl_engine.losses import rows_without_gradient, sums_rows
from vlkernels.training.verl_engine.origins import ORIGINS, Origins
from vlkernels.training.verl_engine.passes import MicroBatches, Pass, PassAtOrigins, PassByRows
from vlkernels.training.verl_engine.rows import read_samples
from vlkernels.training.verl_engine.trainer_info import TrainerInfo, logger, say_not_shared

if TYPE_CHECKING:
    from verl.workers.config import EngineConfig, HFModelConfig

_actors: WeakSet["SharedEngine"] = WeakSet()
_frames = cache(EncodedFrames)  # one for the actor and its reference


class SharedEngine:
    """Goes before verl's engine in a subclass. What packs do not support runs as it would without us, and says why."""

    kind: ClassVar[str]
    takes_positions: ClassVar[bool]  # whether the stock engine hands the batch's to the model
    module: Any
    model_config: "HFModelConfig"
    engine_config: "EngineConfig"
    get_data_parallel_group: Callable[[], dist.ProcessGroup]

    def __init__(self, trainer: TrainerInfo, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.trainer, self.shares = trainer, True
        self.has_dropout = self.has_balance_loss = self.freezes_tower = False  # until the model is built
        self.current: Pass | None = None
        self.limits = NO_LIMITS  # of the last update's packs
        speaks = dist.get_rank() == 0 and not self.engine_config.forward_only
        self.log = SharingLog.to_logger(f"{trainer.name}'s {self.kind} engine", trainer.keep_groups, logger, speaks)
        if not self.engine_config.forward_only:
            _actors.add(self)
        try:
            self.architecture = architecture_of(self.model_config.hf_config)
        except (TypeError, ValueError) as error:
            self.stop_sharing(str(error))
        if getattr(self, "_qat_enabled", False):
            self.stop_sharing("qat.enable is set")
        for reason in unsupported.worker_reasons:
            self.stop_sharing(reason)

    @property
    def model(self) -> nn.Module:
        return self.module

    @property
    def may_cache_gradients(self) -> bool:
        """Whether a pack can run twice with one result, and a micro-batch be split over packs."""
        return not self.has_dropout and not self.has_balance_loss

    @property
    def may_weigh_rows(self) -> bool:
        """Whether the engine adds nothing to the loss that depends on which rows meet in a micro-batch."""
        return not self.has_balance_loss

    def initialize(self) -> None:
        super().initialize()  # type: ignore[misc]
        if self.shares:
            stages = all_gather_objects(has_dropout(self.model), Communicator(None))  # all must cut the same packs
            backend = backend_of(self.model)
            self.has_dropout, self.has_balance_loss = any(stages), backend.has_balance_loss
            # Asked now, since switching adapters off also freezes them.
            self.freezes_tower = backend.tower is not None and is_frozen(backend.tower)

    def score_ahead(self, current: Pass) -> None:
        """Fill the gradient cache of the pass's plan."""
        raise NotImplementedError

    def in_waves(self, plan: Plan, idle: list[int]) -> Plan:
        """Cut the plan again for waves of completions, on a backend that has them, if they save work."""
        return plan

    def stop_sharing(self, reason: str) -> None:
        """Run as stock from now on. Call it on all ranks alike."""
        if self.shares and dist.get_rank() == 0:
            say_not_shared(reason)
        self.shares = False

    def reason_not_to_share(self, data: TensorDict) -> str | None:
        """Say why this batch cannot run as packs, on all ranks alike."""
        return unsupported.reason_in_batch(data)

    def stop_at_batch(self, reason: str) -> None:
        """Give way to verl for a batch that asks for what the worker's config did not announce."""
        self.stop_sharing(reason)

    def forward_backward_batch(self, data: TensorDict, loss_function: Function, forward_only: bool = False) -> Any:
        stock = super().forward_backward_batch  # type: ignore[misc]
        if self.shares and (reason := self.reason_not_to_share(data)):
            self.stop_at_batch(reason)
        if not self.shares:
            return stock(data, loss_function, forward_only)

        def packs(data: TensorDict, **options: object) -> MicroBatches:
            cut = partial(prepare_micro_batches, **options)
            self.current = self._planned(data, cut, loss_function, learns=not forward_only)
            return MicroBatches([TensorDict({}, batch_size=[1]) for _ in self.current.plan.packs], self.current.indices)

        def results(output_lst: object, indices: list[list[int]] | None, data: TensorDict) -> Any:
            assert self.current
            return postprocess_batch_func(self.current.results(), indices, data)

        module = sys.modules[stock.__module__]
        reuse = _frames().serving(self.model) if any(actor.freezes_tower for actor in _actors) else nullcontext()
        try:
            with reuse, mock.patch.multiple(module, prepare_micro_batches=packs, postprocess_batch_func=results):
                return stock(data, loss_function, forward_only)
        finally:
            self.current = None
            if not forward_only and tu.get(data, "update_lr_scheduler", True):  # the generation's last mini-batch
                _frames().clear()

    def _planned(self, data: TensorDict, cut: Function, loss_function: Function, learns: bool) -> Pass:
        micro_batches, origins = MicroBatches(*cut(data)), None
        if learns and self._needs_origins(data, loss_function):
            comm = Communicator(self.get_data_parallel_group())
            moved = Origins(data, comm)
            stock = MicroBatches(*cut(moved.stock_batch()))
            # Long rows fill a micro-batch each, wherever they are. Then no rows meet, and no pack runs twice.
            if not all(all_gather_objects(len(stock.data) == len(micro_batches.data) == len(data), comm)):
                micro_batches, origins = stock, moved
        samples = read_samples(data, SampleStore(self.architecture), self.takes_positions)
        rows = micro_batches.rows if learns else None  # without gradients, packs need not follow the micro-batches
        mixes_groups = learns and (origins or tu.get(data, "use_dynamic_bsz"))
        if weights := self._row_weights(loss_function, micro_batches, origins) if mixes_groups else None:
            rows = None
        elif origins:
            rows = [list(range(len(data)))]
        most, rescore = environment.pack_samples(), learns and self.may_cache_gradients
        plan = cut_packs(self.model, samples, rows, most_samples=most, rescore=rescore)
        plan = self.in_waves(plan, rows_without_gradient(loss_function, data) if learns else [])
        if learns:
            self.log.note(plan)
            self.limits = plan.limits
        current = (
            PassAtOrigins(data, plan, micro_batches, origins) if origins else Pass(data, plan, micro_batches, learns)
        )
        if weights:
            current = PassByRows(data, plan, weights, current)
        if plan.ahead:
            with torch.no_grad():
                self.score_ahead(current)
        return current

    def _row_weights(self, loss_function: Function, stock: MicroBatches, origins: Origins | None) -> list[float] | None:
        """Find the weight of each row's own loss in that of its micro-batch, if the loss is such a sum."""
        weights: dict[int, float] = {}
        for micro_batch, rows in zip(stock.data, stock.rows, strict=True):
            if not self.may_weigh_rows or (found := self.trainer.row_weights(loss_function, micro_batch)) is None:
                return None
            weights.update(zip(rows, found, strict=True))
        in_order = [weights[row] for row in range(len(weights))]
        return origins.from_origin(in_order) if origins else in_order

    def _needs_origins(self, data: TensorDict, loss_function: Function) -> bool:
        """Tell whether the driver's regrouping would change a row's weight in a loss on this rank's micro-batches."""
        has_single_rows = not tu.get(data, "use_dynamic_bsz") and tu.get(data, "micro_batch_size_per_gpu") == 1
        if ORIGINS not in data or has_single_rows or sums_rows(loss_function):
            return False
        if not self.may_cache_gradients:
            raise ValueError(
                "vlkernels regrouped the rows for verl's ppo_loss, but this worker has another loss, whose weights it "
                "cannot keep under dropout; turn dropout off, or use one row in each micro-batch"
            )
        return True


class Actor(NamedTuple):
    """What the driver needs to know of an actor that shares prompts."""

    has_dropout: bool
    has_balance_loss: bool  # a MoE's, which ties the rows of a micro-batch together
    may_weigh_rows: bool
    limits: PackLimits = NO_LIMITS


def sharing_actor() -> Actor | None:
    """Describe this process's actor to the driver, or return None if it shares nothing."""
    sharing = (one for one in _actors if one.shares)
    return next((Actor(one.has_dropout, one.has_balance_loss, one.may_weigh_rows, one.limits) for one in sharing), None)
