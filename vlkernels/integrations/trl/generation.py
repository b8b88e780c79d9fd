"""One generation's prompts, each read once by the ranks that run it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from datasets.fingerprint import Hasher
from torch import Tensor

from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.packing.placeholders import refuse_vision_spans
from vlkernels.packing.sample import Sample
from vlkernels.training.store import SampleStore

Prompt = dict[str, Any]  # `input_ids` [1, tokens], and any pixels


class Generation:
    """`rows[i]` is the index in `prompts` of this rank's row i, and `pooled_rows` the same for all the CP group's."""

    def __init__(
        self, conversations: Sequence[Any], read: Callable[[Any], Prompt], ranks: ContextRanks, config: Any
    ) -> None:
        keys = [Hasher.hash(one) for one in conversations]
        distinct = dict(ranks.pooled(list(dict(zip(keys, conversations, strict=True)).items())))
        places = {key: place for place, key in enumerate(distinct)}
        self.rows = [places[key] for key in keys]
        self.pooled_rows: list[int] = ranks.pooled(self.rows)
        self.store = SampleStore(config)
        outcome: RankReport | Exception = RankReport(counts=[len(distinct)])
        try:
            self.prompts = [read(one) for one in distinct.values()]
        except Exception as error:
            outcome = error
        (self.most_prompts,) = check_ranks(ranks.world, outcome)  # on any rank

    def own_ids(self) -> list[list[int]]:
        lists = {index: self.prompts[index]["input_ids"][0].tolist() for index in set(self.rows)}
        return [lists[index] for index in self.rows]

    def refuse_later_media(self, completions: Sequence[Sequence[int]], env_masks: Sequence[Sequence[int]]) -> None:
        """Raise for an image among the environment's tokens, since TRL has no way to bring its pixels.

        `samples` cannot tell: it has log-probs taken of those tokens too, as TRL does.
        """
        architecture = self.store.architecture
        vocabulary, name = architecture.vocabulary, "the environment's part of a completion from rollout_func"
        for completion, env_mask in zip(completions, env_masks, strict=True):
            ids, is_sampled = np.asarray(completion), np.asarray(env_mask) != 0
            is_seen = ~is_sampled & (np.arange(len(ids)) < max(np.flatnonzero(is_sampled), default=0))
            if not architecture.is_generic:
                refuse_vision_spans(ids, is_seen, vocabulary, name, shortest=1)
            elif np.isin(ids[is_seen], [vocabulary.image, vocabulary.video]).any():
                raise ValueError(
                    f"{name} has placeholders of an image or a video without pixels, which would be trained on as "
                    "text. Pass the pixels of every turn, as vlkernels.trajectory_logprobs takes them"
                )

    def samples(self, prompts: Sequence[int], ids: Tensor, mask: Tensor) -> list[Sample]:
        """Some rows, from their prompts' indexes and TRL's padded completions."""
        samples = []
        for index, tokens, real in zip(prompts, ids.cpu().numpy(), mask.cpu().numpy() != 0, strict=True):
            prompt = self.prompts[index]
            row = np.concatenate([prompt["input_ids"][0].numpy(), tokens[real]])
            samples.append(self.store.read(row, real[real], prompt))
        return samples
