"""What replaces slime's functions around a forward step. To slime's schedule, a pack is one micro-batch."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import mpu
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vlkernels.frameworks.wrapping import Function
from vlkernels.integrations.slime.exchange import MEDIA
from vlkernels.layout.transfers import to_device
from vlkernels.packing.sample import Sample
from vlkernels.training.logprobs import model_inputs
from vlkernels.training.packs import RowPack, Scores

if TYPE_CHECKING:
    from slime.backends.megatron_utils.data import DataIterator


class PackIndexes(list[int]):
    """An entry of slime's `micro_batch_indices`. The pack and its pixels live as long as the rollout's data."""

    def __init__(self, indexes: Iterable[int], pack: RowPack) -> None:
        super().__init__(indexes)
        self.pack = pack

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # for slime's debug dumps


class _Tokens(list[Tensor]):
    """slime's `unconcat_tokens`, the only part of a batch that it passes on with the model's output."""

    def __init__(self, tokens: Iterable[Tensor], samples: Sequence[Sample]) -> None:
        super().__init__(tokens)
        self.samples = samples


def get_batch(args: Namespace, model: nn.Module, iterator: "DataIterator", keys: Sequence[str]) -> dict[str, Any]:
    pack = iterator.micro_batch_indices[iterator.offset].pack
    batch = iterator.get_next(keys)
    entropy = torch.is_grad_enabled() or args.use_rollout_entropy
    return batch | {
        "unconcat_tokens": _Tokens(batch["tokens"], [pack.plan.samples[row] for row in pack.rows]),
        "packed_seq_params": None,
        "full_loss_masks": None,
        MEDIA: model_inputs(model, pack, args.rollout_temperature, entropy),  # slime passes these on as keywords
        "vlk_pack": pack,
    }


def get_log_probs_and_entropy(
    scores: Tensor,
    *,
    unconcat_tokens: _Tokens,
    response_lengths: Sequence[int],
    with_entropy: bool = False,
    **_: object,
) -> tuple[Tensor, dict[str, list[Tensor]]]:
    """Split [rows, most scored, 1 or 2] into each response's values, of which a CP rank keeps its zigzag part."""
    from slime.backends.megatron_utils.cp_utils import slice_log_prob_with_cp

    mine = []
    for row, sample, length in zip(scores, unconcat_tokens.samples, response_lengths, strict=False):
        values = row[: len(sample.scored)].float()
        if len(values) < length:
            places = to_device(sample.scored - (sample.length - length), values.device)
            values = values.new_zeros((length, values.shape[1])).index_copy(0, places, values)
        mine.append(slice_log_prob_with_cp(values, sample.length, length))
    names = ("log_probs", "entropy")[: 1 + with_entropy]
    return scores.new_empty(0), {name: [values[:, column] for values in mine] for column, name in enumerate(names)}


def loss_function(
    stock: Function,
    averages: bool,
    args: Namespace,
    batch: dict[str, Any],
    packs: int,
    step_size: int,
    output: Tensor,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Call slime's own for each of the pack's micro-batches. It multiplies by `packs`, by which the schedule divides.

    With `averages`, the result is the mean over slime's micro-batches of each one's mean over its tokens.
    """
    pack: RowPack = batch["vlk_pack"]
    if output.requires_grad and mpu.get_context_parallel_world_size() > 1:
        output.register_hook(_summed_over_cp)
    lines = {row: line for line, row in enumerate(pack.rows)}
    tokens, log = output.new_zeros((), dtype=torch.int), {"keys": [], "values": output.new_zeros(())}

    def micro_batch_loss(index: int, scores: Scores) -> Tensor:
        nonlocal tokens, log
        rows = pack.plan.micro_batches[index]
        part = {
            name: [values[lines[row]] for row in rows] if isinstance(values, list) else None
            for name, values in batch.items()
        }
        part["unconcat_tokens"] = _Tokens(part["tokens"] or (), [pack.plan.samples[row] for row in rows])
        loss, count, its_log = stock(args, part, packs, step_size, pad_sequence(scores.rows, batch_first=True))
        tokens, log = tokens + count, its_log | {"values": log["values"] + its_log["values"]}
        return loss / count.clamp(min=1) * pack.weight if averages else loss

    loss = pack.loss(output, micro_batch_loss)
    return loss, tokens if args.calculate_per_token_loss and not averages else torch.ones_like(tokens), log


def _summed_over_cp(gradient: Tensor) -> Tensor:
    """Give each of a pack's ranks the whole loss's gradient. In slime each has only that of its own tokens."""
    whole = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(whole, group=mpu.get_context_parallel_group())
    return whole
