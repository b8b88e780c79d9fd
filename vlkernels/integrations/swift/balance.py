"""Megatron's load-balancing loss for a pack, equal to that of the micro-batches it stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vlkernels.host_data import to_device
from vlkernels.integrations.swift.job import Job


class Balance:
    """Each micro-batch has a loss of its own, over its own tokens, so a shared prompt counts in all of them."""

    def __init__(self, job: Job, weight: float) -> None:
        """`weight` is a micro-batch's share of the step over a pack's, since Megatron averages over the packs."""
        uses = np.stack([np.bincount(rows, minlength=len(job.owners)) for rows in job.group.micro_batch_rows])
        self._uses = to_device(uses[:, job.held], job.device).float()  # [micro-batches, held]
        self._tokens = to_device(uses.sum(axis=1), job.device).float()
        self._weight = weight

    @contextmanager
    def applied_to(self, layer: Any) -> Iterator[None]:
        routers = [module for module in layer.modules() if hasattr(type(module), "_apply_aux_loss")]
        for router in routers:
            router._apply_aux_loss = partial(self._attach, router)
        try:
            yield
        finally:
            for router in routers:
                del router._apply_aux_loss

    def _attach(self, router: Any, probs: Tensor, scores: Tensor, chosen: Tensor, **_: Any) -> Tensor:
        load = self._uses @ chosen.float()
        dist.all_reduce(load, group=router.tp_cp_group)
        with torch.autocast(scores.device.type, enabled=False):
            per_micro_batch = (load * (self._uses @ scores.float())).sum(1) / self._tokens**2
        factor = router.get_aux_loss_coeff("aux_loss") * self._weight
        loss = per_micro_batch.sum() * factor * scores.shape[1] / router.topk
        return router.attach_and_log_load_balancing_loss(probs, factor, loss, "load_balancing_loss", router.tp_cp_group)
