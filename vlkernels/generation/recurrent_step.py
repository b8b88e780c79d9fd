"""A gated delta net on one new token of each sequence."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from vlkernels.ops.delta_net.naive import unit_length
from vlkernels.runtime.recurrence import DeltaInputs, DeltaState


def recurrent_step(inputs: DeltaInputs, state: DeltaState) -> Tensor:
    """Return [sequences, value heads, value dim]. The state changes in place, as a CUDA graph needs."""
    matrix, history = state
    (sequences, heads, key_dim, value_dim), dtype = matrix.shape, inputs.qkv.dtype
    with torch.autocast(matrix.device.type, enabled=False):
        window = torch.cat([history, inputs.qkv[:, None]], dim=1)  # [sequences, kernel, channels]
        history.copy_(window[:, 1:])
        mixed = silu((window.to(matrix.dtype) * inputs.weight.T).sum(1)).to(dtype).to(matrix.dtype)
        qk, v = mixed.tensor_split([-heads * value_dim], dim=1)
        qk, _ = unit_length(qk.unflatten(1, (2, -1, key_dim)).transpose(1, 2))
        qk = qk.repeat_interleave(heads // qk.shape[1], dim=1)  # [sequences, value heads, q or k, key dim]
        q, k = qk.chunk(2, dim=2)
        # One read of the old state serves both: q (S + k^T update) = q S + (q . k) update.
        seen, known = (qk @ matrix.mul_(inputs.g.exp()[..., None, None])).chunk(2, dim=2)
        update = inputs.beta[..., None, None] * (v.view(sequences, heads, 1, value_dim) - known)
        matrix.addcmul_(k.mT, update)
        out = seen.addcmul((q * k).sum(3, keepdim=True), update) * key_dim**-0.5
    return out.squeeze(2).to(dtype)
