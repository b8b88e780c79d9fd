"""What a group's recurrent layers remember: for each sample, a copy of the prompt's state that goes its own way."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from vlkernels.ops.delta_net.naive import unit_length
from vlkernels.runtime.recurrence import DeltaInputs, DeltaState


class GroupStates:
    def __init__(self, samples: int) -> None:
        self._samples = samples
        self.layers: dict[int, DeltaState] = {}

    def fork(self, layer: int, prompt: DeltaState) -> None:
        self.layers[layer] = DeltaState(*(torch.cat([part.contiguous()] * self._samples) for part in prompt))

    def tensors(self) -> list[Tensor]:
        return [part for state in self.layers.values() for part in state]

    def keep(self, samples: Tensor) -> None:
        for layer, state in self.layers.items():
            self.layers[layer] = DeltaState(*(part[samples] for part in state))

    def advance(self, inputs: DeltaInputs, layer: int) -> Tensor:
        """[samples, value heads, value dim] from a token of each. The states change in place, as a CUDA graph needs."""
        matrix, history = self.layers[layer]
        (samples, heads, key_dim, value_dim), dtype = matrix.shape, inputs.qkv.dtype
        with torch.autocast(matrix.device.type, enabled=False):
            window = torch.cat([history, inputs.qkv[:, None]], dim=1)
            history.copy_(window[:, 1:])
            mixed = silu((window.to(matrix.dtype) * inputs.weight.T).sum(1)).to(dtype).to(matrix.dtype)
            qk, v = mixed.tensor_split([-heads * value_dim], dim=1)
            qk, _ = unit_length(
                qk.unflatten(1, (2, -1, key_dim)).transpose(1, 2)
            )  # [samples, key heads, q or k, key dim]
            qk = qk.repeat_interleave(heads // qk.shape[1], dim=1)
            q, k = qk.chunk(2, dim=2)
            # One read of the old state serves both: q (S + k^T update) = q S + (q . k) update.
            seen, known = (qk @ matrix.mul_(inputs.g.exp()[..., None, None])).chunk(2, dim=2)
            update = inputs.beta[..., None, None] * (v.view(samples, heads, 1, value_dim) - known)
            matrix.addcmul_(k.mT, update)
            out = seen.addcmul((q * k).sum(3, keepdim=True), update) * key_dim**-0.5
        return out.squeeze(2).to(dtype)
