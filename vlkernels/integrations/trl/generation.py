"""One generation's prompts, each read once by the ranks that run it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from datasets.fingerprint import Hasher
from torch import Tensor

from vlkernels.integrations.regroup import SampleStore
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.packing.sample import Sample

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
        outcome: int | Exception = len(distinct)
        try:
            self.prompts = [read(one) for one in distinct.values()]
        except Exception as error:
            outcome = error
        self.most_prompts = ranks.most(outcome)  # on any rank

    def own_ids(self) -> list[list[int]]:
        lists = {index: self.prompts[index]["input_ids"][0].tolist() for index in set(self.rows)}
        return [lists[index] for index in self.rows]

    def samples(self, prompts: Sequence[int], ids: Tensor, mask: Tensor) -> list[Sample]:
        """Some rows, from their prompts' indexes and TRL's padded completions."""
        samples = []
        for index, tokens, real in zip(prompts, ids.cpu().numpy(), mask.cpu().numpy() != 0, strict=True):
            prompt = self.prompts[index]
            row = np.concatenate([prompt["input_ids"][0].numpy(), tokens[real]])
            samples.append(self.store.read(row, real[real], prompt))
        return samples
