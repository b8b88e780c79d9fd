"""The bytes of the sampler's batch and KV cache. The runtime and the planner both ask here."""

from dataclasses import dataclass

PAGE_SIZE = 16
SPARE_PAGES = 1  # page 0 takes what the padding of a batch writes
MAX_SEQUENCES = 256  # in one rank's batch, by default
_FP32 = 4
_BYTES_PER_LOGIT = 40  # the sampler's fp32 copies, with the sort of top-p


def own_page_count(prompt_tokens: int, max_new_tokens: int) -> int:
    """Count the pages of one sample. They start with the prompt's last, partial page; its last token is never fed."""
    return -(-(prompt_tokens % PAGE_SIZE + max_new_tokens - 1) // PAGE_SIZE)


def sequence_bytes(vocabulary: int, state_values: int) -> int:
    """Count a sequence's logits and recurrent states. The check of a CUDA graph holds the states twice."""
    return _BYTES_PER_LOGIT * vocabulary + 2 * _FP32 * state_values


@dataclass(frozen=True)
class CacheDemand:
    """What one rank's samples ask of the cache."""

    sequences: int = 0
    all_pages: int = SPARE_PAGES  # if they all run at once
    fewest_pages: int = SPARE_PAGES  # if they run one at a time
    longest: int = 1  # the pages of one sequence, with its prompt


@dataclass(frozen=True)
class BatchFootprint:
    """All that the bytes of one rank's batch depend on."""

    demand: CacheDemand
    token_bytes: float  # of its keys and values, in all the layers
    sequence_bytes: int

    @property
    def page_bytes(self) -> float:
        return max(1, PAGE_SIZE * self.token_bytes)

    @property
    def least_bytes(self) -> float:
        """Of one sample, with the prompts of its prefill."""
        return self.demand.fewest_pages * self.page_bytes + self.sequence_bytes

    def sizes_within(self, room: float, max_sequences: int) -> tuple[int, int]:
        """Return the sequences of the batch and the pages of the cache. Both are enough for one sample."""
        demand, spare = self.demand, max(0, room - self.least_bytes)
        sequences = int(min(max_sequences, max(1, demand.sequences), 1 + spare / 2 / self.sequence_bytes))
        spare -= (sequences - 1) * self.sequence_bytes
        return sequences, int(min(demand.all_pages, demand.fewest_pages + spare / self.page_bytes))
