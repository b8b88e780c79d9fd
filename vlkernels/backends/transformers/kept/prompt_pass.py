"""The pass over some prompts whose graph waits for their completions."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_dtype
from vlkernels.ops.attention import checked_inputs
from vlkernels.packing.sample import PackedSamples
from vlkernels.runtime.checkpoint_policy import CheckpointPolicy
from vlkernels.runtime.job import Request
from vlkernels.runtime.kept import Kept
from vlkernels.runtime.recurrence import DeltaInputs


class PromptPass(ModelJob):
    """An ordinary job for the logits that follow each prompt, which also keeps what later tokens see of the prompts.

    Attributes:
        keys: each attention layer's keys and values, [this rank's tokens, kv_heads, dim].
        states: each recurrent layer's `DeltaState` after each prompt, whole on every rank.
        logits: [prompts, vocabulary], on every rank.
        next_positions: [axes, prompts] of the token after each prompt.
        has_gradient: whether a wave has run backward through these prompts.
    """

    def __init__(
        self, packed: PackedSamples, parts: Parts, settings: PatchSettings, policy: Callable[[], CheckpointPolicy]
    ) -> None:
        self.packed, self.last_tokens = packed, np.array([places[-1] for places in packed.rows])
        super().__init__(Request(packed.pack, self.last_tokens), parts, settings)
        self.keys: dict[int, Kept] = {}
        self.states: dict[int, Kept] = {}
        self.logits, self.has_gradient = Kept(), False
        self._policy = policy
        self._output: Tensor | None = None  # where backward starts

    def choose_checkpoints(self, model: nn.Module) -> CheckpointPolicy:
        return self._policy()

    def start(self, model: nn.Module) -> None:
        """Run forward. What the model's wrappers return is held, since FSDP's hooks for backward are on that."""
        self._output = model(vlk_job=self)["logits"]

    def run(self, lm: PreTrainedModel) -> dict[str, Any]:
        logits = super().run(lm)["logits"]
        self.logits, self.next_positions = Kept(logits), self.forward.next_positions(self, self.last_tokens)
        return {"logits": logits.clone()}  # FSDP warns of a view

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        _, k, v, _ = checked_inputs(k, k, v, scale, self.settings.backend)  # the last layer has fewer queries
        return _keeping(self.keys, layer, super().attend(q, k, v, scale, layer), k, v)

    def recur(self, inputs: DeltaInputs, layer: int) -> Tensor:
        out, state = self.recurrence.with_state(inputs, self.last_tokens)
        return _keeping(self.states, layer, out, *state)

    def free_kept(self) -> None:
        """Free all but the graph and the waves' gradients, which are what `backward` needs."""
        for kept in (*self.keys.values(), *self.states.values()):
            kept.tensors = []

    def backward(self) -> None:
        """Run backward with the gradients that the waves have left, or with zeros to keep step with other ranks."""
        assert self._output is not None
        if self._output.requires_grad:
            device = self._output.device
            with torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext():
                self._output.backward(self.logits.gradient_sums()[0].to(self._output.dtype))

    def release(self) -> None:
        """Drop the graph, whose checkpoints refer to this job, and all that was kept."""
        for kept in (*self.keys.values(), *self.states.values(), self.logits):
            kept.clear()  # a wave's graph may still refer to it
        self._output, self.keys, self.states, self.logits = None, {}, {}, Kept()
        self.checkpoint_policy = CheckpointPolicy()


def _keeping(layers: dict[int, Kept], layer: int, output: Tensor, *tensors: Tensor) -> Tensor:
    if layer not in layers:  # or this is a checkpoint's second run
        layers[layer] = Kept(*tensors)
    return layers[layer].attach(output, *tensors)
