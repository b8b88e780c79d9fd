"""The loop of a rollout: prefill the next prompts when there is room, and otherwise decode a token of the batch."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from transformers import PreTrainedModel

from vlkernels.backends.transformers.gathered_weights import weights_gathered
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.generation.batch import Batch, Completion
from vlkernels.generation.decoding import Decoder
from vlkernels.generation.options import GroupOptions
from vlkernels.generation.prefill import Prefill
from vlkernels.memory.sampling import own_page_count
from vlkernels.ops.lora import constant_adapters

Results = dict[tuple[int, int], tuple[list[int], list[float]]]  # tokens and log-probs, by prompt and sample


class Rollout:
    """`model(vlk_job=rollout)` calls `run` inside the model's forward, where its wrappers have done their part.

    Args:
        prefills: equally many on all of `peers`, which run each one together.
        peers: the context-parallel group, and FSDP's groups if `gathers_each_step`.
        gathers_each_step: FSDP's weights do not stay gathered, so every step is a collective too.
    """

    def __init__(
        self,
        prefills: Sequence[Prefill],
        groups: Sequence[GroupOptions],
        batch: Batch,
        decoder: Decoder,
        peers: Sequence[Communicator],
        gathers_each_step: bool,
    ) -> None:
        self._prefills, self._groups, self._batch, self._decoder = deque(prefills), groups, batch, decoder
        self._peers, self._gathers_each_step = peers, gathers_each_step
        self._waiting: deque[list[Completion]] = deque()  # by prompt, those that are prefilled and not in the batch
        self.results: Results = {}

    def run(self, lm: PreTrainedModel) -> dict[str, object]:
        """The results stay here, since wrappers would walk through every number that a forward returns."""
        gathered = nullcontext() if self._gathers_each_step else weights_gathered(lm)
        with gathered, constant_adapters(self._decoder.backend):
            while True:
                self._admit()
                is_full, is_running = not self._has_room(), bool(self._batch.running)
                if self._prefills or self._gathers_each_step:  # or this rank goes on alone
                    is_full, is_running = map(bool, check_ranks(self._peers, RankReport(counts=[is_full, is_running])))
                if not is_full:
                    self._prefill(lm, self._prefills.popleft())
                elif is_running:
                    self._step()
                else:
                    assert not self._prefills, "an empty cache holds any one prefill"
                    return {}

    def _has_room(self) -> bool:
        """Tell whether there is a next prefill, and room for it with any one of its samples."""
        if not self._prefills:
            return False
        prefill = self._prefills[0]
        if not prefill.places:
            return True
        tokens, prompts = prefill.prompts.packed.rows, prefill.prompts.prompts
        own = max(own_page_count(len(tokens[at]), self._groups[prompts[at]].max_new_tokens) for at in prefill.places)
        return not self._waiting and self._batch.has_room(prefill.page_count + own)

    def _prefill(self, lm: PreTrainedModel, prefill: Prefill) -> None:
        cache, rank = self._batch.cache, prefill.shard.parallelism.cp_rank
        for place, cached in zip(prefill.places, prefill.fill(lm, cache), strict=True):
            prompt, completions = prefill.prompts.prompts[place], []
            for sample in np.flatnonzero(prefill.prompts.ranks[place] == rank).tolist():
                completion = Completion(cached, self._groups[prompt], sample)
                self.results[prompt, sample] = completion.tokens, completion.logprobs
                cache.hold(cached.pages)
                completions.append(completion)
            self._waiting.append(completions)

    def _admit(self) -> None:
        while self._waiting and self._batch.has_room(self._waiting[0][0].own_page_count):
            del self._waiting[0][: self._batch.admit(self._waiting[0])]
            if not self._waiting[0]:
                self._waiting.popleft()

    def _step(self) -> None:
        if not self._batch.running:
            if self._gathers_each_step:
                self._decoder.idle()
            return
        # An eager step is bound by dispatch, which this mode shortens. FSDP must gather into ordinary tensors.
        with nullcontext() if self._gathers_each_step else torch.inference_mode():
            logits = self._decoder.logits()
        self._batch.advance(logits)
