"""A decoding step of the batch: the logits of one more token for each running completion."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers import PreTrainedModel

from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.generation.batch import Batch
from vlkernels.generation.cuda_graph import FEWEST_STEPS, GraphedStep
from vlkernels.generation.recurrent_step import recurrent_step
from vlkernels.memory.sampling import PAGE_SIZE
from vlkernels.ops.attention import checked_inputs
from vlkernels.ops.choice import on_gpu, uses_kernel
from vlkernels.ops.decode import decode_attention
from vlkernels.ops.decode.plan import DecodePlan, DecodePlanner
from vlkernels.runtime.recurrence import DeltaInputs, DeltaState

# A step is bound by reading the weights, so padding costs little and few sizes of graph are enough.
_GRAPH_SIZES = (16, 64, 256, 1024)
_STEPS_TO_SHRINK = 512  # with fewer to go, a smaller graph does not repay its capture


class Decoder:
    """With the decode kernel a step takes all that changes from tensors and reads nothing back, so it can be a graph.

    A graph has a fixed number of rows. Those beyond the running completions have no keys, and write to a spare page.

    Args:
        obstacle: why no graph may be captured, if the caller knows a reason.
    """

    def __init__(
        self, batch: Batch, parts: Parts, settings: PatchSettings, wants_graph: bool, obstacle: str | None
    ) -> None:
        self._batch, self._parts, self._settings, self._obstacle = batch, parts, settings, obstacle
        self._architecture = architecture = parts.architecture
        self.backend = settings.backend
        example = torch.empty(0, dtype=next(parts.decoder.parameters()).dtype, device=batch.device)
        self._has_kernel = uses_kernel("decode", settings.backend, example)
        self._planner = DecodePlanner.of(architecture.heads, architecture.kv_heads, PAGE_SIZE, batch.device)
        if not self._has_kernel:  # PyTorch's kernel takes any number of sequences at once
            self._planner = DecodePlanner(PAGE_SIZE, members=batch.size, splits=1)
        self._inputs = batch.table.new_zeros((3, batch.size), dtype=torch.int64)  # tokens, slots and counts of keys
        self._positions = self._inputs.new_zeros((1, batch.size))  # [axes, batch.size]
        self._may_capture = wants_graph and self._has_kernel and on_gpu(batch.table)
        self._graphs: dict[int, GraphedStep] = {}

    def logits(self) -> Tensor:
        """Return [running, vocabulary], which holds until the next call."""
        running = self._batch.running
        self._write_inputs([completion.step_inputs() for completion in running])
        if (size := self._graph_size()) is None:
            return self.step(len(running))
        logits = self._graphs[size](partial(self.step, size))
        self._may_capture = not self._graphs[size].is_eager
        return logits[: len(running)]

    def step(self, size: int) -> Tensor:
        """Run the batch's first rows on the inputs that `logits` left."""
        (tokens, slots, lengths), positions = self._inputs[:, :size], self._positions[:, :size]
        plan = self._planner.plan(self._batch.table[:size], lengths.int(), self.backend)
        return self._run(tokens, positions, partial(self._attend, slots, plan), self._recur)

    def idle(self) -> None:
        """Make the calls of a step, and so FSDP's collectives, on one token that nobody reads."""
        zeros = torch.zeros((self._architecture.position_axes, 1), dtype=torch.int64, device=self._batch.device)
        self._run(zeros[0], zeros, lambda q, *_: q, self._recur_on_nothing)

    def _write_inputs(self, sequences: Sequence[list[int]]) -> None:
        """Put each running completion's `step_inputs` where a step reads them.

        On a generic model, a prompt with media may have positions on several axes, or fractional ones, while a prompt
        of text has one whole number for all axes. So the positions take the widest form that has come so far.
        """
        axes = max(len(self._positions), *(len(inputs) - 3 for inputs in sequences))
        table = np.zeros((self._batch.size, 3 + axes))  # float64 holds these integers exactly
        table[: len(sequences)] = [[*inputs, *inputs[-1:] * (3 + axes - len(inputs))] for inputs in sequences]
        dtype = torch.float32 if (table % 1).any() else self._positions.dtype
        if (axes, dtype) != (len(self._positions), self._positions.dtype):
            self._positions = self._positions.new_empty((axes, self._batch.size), dtype=dtype)
            self._graphs.clear()  # they read the old tensor
        columns = torch.from_numpy(table.T)
        self._inputs.copy_(columns[:3])
        self._positions.copy_(columns[3:])

    def _graph_size(self) -> int | None:
        """Return the rows of the graph for this step, which is made if need be, or None for an eager step."""
        if not self._may_capture:
            return None
        running = self._batch.running
        fitting = min(size for size in (*_GRAPH_SIZES, self._batch.size) if size >= len(running))
        if fitting in self._graphs:
            return fitting
        larger = min((size for size in self._graphs if size > fitting), default=None)
        steps_left = max(completion.group.max_new_tokens - len(completion.tokens) for completion in running)
        if steps_left < (FEWEST_STEPS if larger is None else _STEPS_TO_SHRINK):
            return larger
        states = [state[:fitting] for state in self._batch.state_tensors()]
        obstacle = self._obstacle or _fsdp_obstacle(self._parts)
        self._graphs[fitting] = GraphedStep(states, self._batch.device, self._settings.warn_once, obstacle)
        return fitting

    def _run(
        self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor], recur: Callable[..., Tensor]
    ) -> Tensor:
        step = DecodeStep(tokens, positions, attend, recur, self._architecture, self._settings)
        return self._parts.logits(self._parts.step(step))

    def _attend(
        self, slots: Tensor, plan: DecodePlan, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int
    ) -> Tensor:
        backend, cache = self.backend, self._batch.cache
        q, k, v, scale = checked_inputs(q, k, v, scale, backend)
        cache.write(layer, slots, torch.stack([k, v]))
        keys, values = cache.layers[layer]
        return decode_attention(q, keys, values, plan, scale, backend)

    def _recur(self, inputs: DeltaInputs, layer: int) -> Tensor:
        return recurrent_step(inputs, DeltaState(*(part[: len(inputs.qkv)] for part in self._batch.states[layer])))

    def _recur_on_nothing(self, inputs: DeltaInputs, layer: int) -> Tensor:
        net = self._architecture.delta_net
        assert net is not None
        return inputs.qkv.new_zeros((1, net.value_heads, net.value_dim))


def unreplayable(lm: PreTrainedModel, parts: Parts) -> str | None:
    """Name something that happens in Python at each step, and that a replay would leave out."""
    if is_in_torch_dispatch_mode() or all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return "a dispatch mode or a global hook is active"
    called = (lm.base_model, *parts.decoder.modules(), *parts.head.modules())
    return next((f"a {type(module).__name__} has a hook" for module in called if _has_hook(module)), None)


def _fsdp_obstacle(parts: Parts) -> str | None:
    """A root of FSDP makes other streams wait as its call begins. Within a step, that would break the capture."""
    units = (module for module in (*parts.decoder.modules(), *parts.head.modules()) if isinstance(module, FSDPModule))
    if any(unit._get_fsdp_state()._state_ctx.iter_forward_root is None for unit in units):
        return "parts of the model are sharded by FSDP, but the model that was passed is not"
    return None


def _has_hook(module: nn.Module) -> bool:
    return not all(map(_is_idle, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def _is_idle(hook: object) -> bool:
    """FSDP's only cast while its weights stay gathered. Checkpointing and `output_hidden_states` leave the others."""
    is_fsdp = (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")
    return is_fsdp or getattr(hook, "__name__", "").startswith(("make_inputs_require_grad", "output_capturing_hook"))
