"""What every trainer's adapter does between its scheduler and its loss, for Transformers and Megatron alike.

A row is one of the trainer's sequences, and a group is the rows of one prompt. Where the trainer dispatches rows to its
data-parallel ranks:

    rows_of_rank = assign_groups(uids, prompt_lengths, lengths, dp_size, equal_rows=True)

On each rank, with the same rows on all ranks of TP x CP x PP:

    store = SampleStore(hf_config)                       # one for a generation
    samples = [store.read(row.ids, row.loss_mask, row.processor_output) for row in rows]

    logprobs = score_rows(model, samples, temperature).logprobs         # the old policy or the reference

    plan = cut_packs(model, samples, micro_batches)      # the trainer's own, as lists of indexes into `samples`
    log.note(plan, group_size)                           # a SharingLog, made once
    for pack in plan.packs:                              # equally many on all ranks; the last ones may be empty
        output = score(model, pack, temperature, entropy=True)
        pack.loss(output, micro_batch_loss).backward()

    def micro_batch_loss(index, scores):                 # called once for each of `micro_batches`
        logprobs, entropy = scores.laid_out(response_masks[index])
        return trainer_loss(batches[index], logprobs, entropy)

Put every pass, and `sample_group`, inside `with frames.serving(model):` of one `EncodedFrames`, so that a frozen tower
runs once for each clip. `needs_old_pass` says whether the update's own log-probs can stand in for the old policy's.

Under Megatron, give the schedule `len(plan.packs)` micro-batches. The forward step returns `score`'s result, and the
loss function calls `pack.loss`. The schedule divides by the count of packs, so multiply by `pack.weight`.

Every rank of TP x CP gets all the log-probs and must compute the same loss. `cut_packs` has options for a loss that
communicates, and for micro-batches that scatter the groups.
"""

from vlkernels.runtime.dropout import has_dropout
from vlkernels.training.cutting import cut_packs
from vlkernels.training.dispatching import assign_groups
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.logprobs import model_inputs, score, score_ahead, score_rows
from vlkernels.training.on_policy import needs_old_pass
from vlkernels.training.packs import Plan, RowPack, Scores
from vlkernels.training.store import SampleStore

__all__ = [
    "EncodedFrames",
    "Plan",
    "RowPack",
    "SampleStore",
    "Scores",
    "SharingLog",
    "assign_groups",
    "cut_packs",
    "has_dropout",
    "model_inputs",
    "needs_old_pass",
    "score",
    "score_ahead",
    "score_rows",
]
