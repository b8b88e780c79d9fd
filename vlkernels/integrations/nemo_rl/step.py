"""A pack's forward step, and NeMo-RL's loss on each of its micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.models.megatron.train import LossPostProcessor
from torch import Tensor, nn

from vlkernels.training.logprobs import score
from vlkernels.training.packs import RowPack, Scores

if TYPE_CHECKING:
    from nemo_rl.algorithms.logits_sampling_utils import TrainingSamplingParams
    from nemo_rl.models.megatron.train import LogprobsPostProcessor

Results = dict[int, dict[str, Any]]  # by the first row that each is of


@dataclass(frozen=True)
class Work:
    """What the schedule takes for one micro-batch."""

    pack: RowPack
    data: BatchedDataDict  # the rank's global batch
    scored: Tensor  # [its rows, width]


def forward_step(
    data_iterator: Iterator[Work],
    model: nn.Module,
    post_processing_fn: "LossPostProcessor | LogprobsPostProcessor",
    sampling_params: "TrainingSamplingParams | None" = None,
    global_valid_seqs: Tensor | None = None,
    global_valid_toks: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Results]]]:
    """Stand in for `forward_with_post_processing_fn`: run the next pack, and return its output and what reads it."""
    work, post = next(data_iterator), post_processing_fn

    def logprobs(output: Tensor) -> tuple[Tensor, Results]:
        rows = work.pack.rows
        laid_out = work.pack.part(output).laid_out(work.scored[rows])[0] if rows else output
        return output.new_zeros(()), {row: {"logprobs": laid_out[line, None]} for line, row in enumerate(rows)}

    def loss(output: Tensor) -> tuple[Tensor, Results]:
        results: Results = {}

        def micro_batch_loss(index: int, scores: Scores) -> Tensor:
            rows, total = list(work.pack.plan.micro_batches[index]), output.new_zeros(())
            laid_out, _ = scores.laid_out(work.scored[rows])
            packing = post.cfg["sequence_packing"]
            size = 1 if packing["enabled"] and not packing.get("fuse_loss") else len(rows)  # as NeMo-RL calls its loss
            for start, part in zip(range(0, len(rows), size), laid_out.split(size), strict=True):
                data = work.data.select_indices(rows[start : start + size]).to(output.device)
                value, results[rows[start]] = post.loss_fn(
                    next_token_logprobs=part[:, 1:],
                    data=data,
                    global_valid_seqs=global_valid_seqs,
                    global_valid_toks=global_valid_toks,
                )
                total = total + value
            return total

        # This undoes the schedule's scaling. Each CP rank's gradient is a part of the whole already.
        scale = post.num_microbatches / work.pack.plan.cp_size
        return work.pack.loss(output, micro_batch_loss) * scale, results

    temperature = 1.0 if sampling_params is None else sampling_params.temperature
    return score(model, work.pack, temperature), loss if isinstance(post, LossPostProcessor) else logprobs
