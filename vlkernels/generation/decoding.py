"""The steps after a group's prompt: a token for each sample, against the prompt's one cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.generation.cuda_graph import GraphedStep
from vlkernels.generation.group_cache import PAGE_SIZE, GroupCache
from vlkernels.generation.group_states import GroupStates
from vlkernels.layout.transfers import to_device
from vlkernels.ops.attention import checked_inputs
from vlkernels.ops.choice import on_gpu, uses_kernel
from vlkernels.ops.decode import decode_attention
from vlkernels.ops.decode.naive import one_group
from vlkernels.ops.decode.plan import DecodePlan, DecodePlanner


class GroupDecoder:
    """`position`, [axes, 1], is that of the first new token.

    With the decode kernel a step has fixed shapes, takes all that changes from tensors, and reads nothing back. While
    it is a CUDA graph, a sample that has stopped keeps its row, with no keys. Otherwise it leaves the batch.
    """

    def __init__(
        self, lm: Any, job: ModelJob, cache: GroupCache, states: GroupStates, position: Tensor, wants_graph: bool
    ) -> None:
        self._lm, self._job, self._cache, self._states, self._position = lm, job, cache, states, position
        self._backend, device, architecture = job.settings.backend, job.shard.device, job.architecture
        self._written, self._step = 0, torch.zeros(1, dtype=torch.int64, device=device)
        self._start_batch()
        self._planner = None
        if all(uses_kernel("decode", self._backend, pages) for pages in cache.layers.values()):
            self._planner = DecodePlanner.of(architecture.heads, architecture.kv_heads, PAGE_SIZE, device)
        self._graphed = None
        if wants_graph and self._planner and on_gpu(self._step):
            self._graphed = GraphedStep(states.tensors(), device, job.settings.warn_once, _unreplayable(lm, job))

    def _start_batch(self) -> None:
        samples, device = len(self._cache.table), self._step.device
        self._tokens = torch.zeros(samples, dtype=torch.int64, device=device)
        self._rows = torch.arange(samples, device=device)  # of the samples that are running
        self._is_running = torch.ones_like(self._tokens)

    def logits(self, tokens: Tensor, going_on: Sequence[int]) -> Tensor:
        """`tokens` has one for each row of the last logits. Those at the places `going_on` get the next logits."""
        if len(going_on) < len(tokens):
            places = to_device(np.array(going_on), tokens.device)
            tokens, self._rows = tokens[places], self._rows[places]
            self._is_running.zero_().index_fill_(0, self._rows, 1)
        if len(tokens) < len(self._tokens) and (self._graphed is None or self._graphed.is_eager):
            self._cache.keep(self._rows, self._written)
            self._states.keep(self._rows)
            self._graphed = None
            self._start_batch()
        self._tokens.index_copy_(0, self._rows, tokens)
        self._step.fill_(self._written)
        logits = self._graphed(self.step) if self._graphed else self.step()
        self._written += 1
        return logits if len(logits) == len(tokens) else logits[self._rows]

    def step(self) -> Tensor:
        cache, plan = self._cache, None
        if self._planner:
            lengths = (self._step + (cache.prompt_tokens + 1)) * self._is_running
            plan = self._planner.plan(cache.table, lengths.int(), self._backend)
        attend = partial(self._attend, cache.first_slots + self._step, plan)
        return self._run(self._step + self._position, attend)

    def idle(self) -> None:
        """A step that only makes FSDP's collectives."""
        self._run(self._position, lambda q, *_: q)

    def _run(self, position: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        job, positions = self._job, position.expand(-1, len(self._tokens))
        step = DecodeStep(self._tokens, positions, attend, self._states.advance, job.architecture, job.settings)
        return job.parts.logits(job.parts.step(step))

    def _attend(
        self, slots: Tensor, plan: DecodePlan | None, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int
    ) -> Tensor:
        q, k, v, scale = checked_inputs(q, k, v, scale, self._backend)
        self._cache.write_step(layer, slots, k, v)
        if plan is None:
            return one_group(q, *self._cache.parts(layer, self._written + 1), scale)
        keys, values = self._cache.layers[layer]
        return decode_attention(q, keys, values, plan, scale, self._backend)


def _unreplayable(lm: Any, job: ModelJob) -> str | None:
    """What happens in Python at each step, and would be left out of a replay."""
    if gathers_per_call(lm):
        return "FSDP gathers the weights"
    if is_in_torch_dispatch_mode() or all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return "a dispatch mode or a global hook is active"
    called = (lm.base_model, *job.parts.decoder.modules(), *job.parts.head.modules())
    return next((f"a {type(module).__name__} has a hook" for module in called if _has_hook(module)), None)


def _has_hook(module: nn.Module) -> bool:
    """Those that checkpointing and `output_hidden_states` leave behind do nothing in a step."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    idle = ("make_inputs_require_grad", "output_capturing_hook")
    return not all(getattr(hook, "__name__", "").startswith(idle) for hook in hooks)
