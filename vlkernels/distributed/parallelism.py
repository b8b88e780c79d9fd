"""How the ranks that run one pack together divide it: context, tensor and sequence parallelism."""

from collections.abc import Sequence

from torch import Tensor

from vlkernels.distributed.communicator import Communicator, gather_for_one_loss, gather_rows


class Parallelism:
    """The default is one device. Data and pipeline parallelism are the backend's: each stage has its own of these.

    Args:
        cp: the ranks that split the pack's tokens.
        tp: the ranks that split the heads and the vocabulary. With it, even of one rank, the head is taken to be
            Megatron's kind of column-parallel layer.
        tp_cp: all of them, ordered as `cp.rank * tp.size + tp.rank`. Needed with `tp`.
        sequence_parallel: between layers, each tensor-parallel rank holds only a slice of its `cp` rank's tokens.
        summed_gradients: the trainer sums parameter gradients over `cp`, as Megatron does. Otherwise it averages
            them, as DDP and FSDP do. Either way, every rank computes the same loss from the whole result.
    """

    def __init__(
        self,
        cp: Communicator | None = None,
        tp: Communicator | None = None,
        tp_cp: Communicator | None = None,
        sequence_parallel: bool = False,
        summed_gradients: bool = False,
    ) -> None:
        self.cp_rank, self.cp_size = (cp.rank, cp.size) if cp else (0, 1)
        self.tp_rank, self.tp_size = (tp.rank, tp.size) if tp else (0, 1)
        self.size = self.cp_size * self.tp_size
        self.cp, self.tp = cp if self.cp_size > 1 else None, tp
        self.tp_cp = (tp_cp or cp) if self.size > 1 else None
        self.sequence_parallel, self.summed_gradients = sequence_parallel and self.tp_size > 1, summed_gradients
        place = (self.tp_cp.rank, self.tp_cp.size) if self.tp_cp else (0, 1)
        if place != (self.cp_rank * self.tp_size + self.tp_rank, self.size):
            raise ValueError(
                f"this is rank {place[0]} of {place[1]} in TP x CP, but {self.tp_rank} of {self.tp_size} in TP and "
                f"{self.cp_rank} of {self.cp_size} in CP; order the ranks with TP innermost, as Megatron's default does"
            )

    @property
    def token_multiple(self) -> int:
        """Return what a pack's length must be a multiple of. Sequence parallelism needs equal slices."""
        return self.size if self.sequence_parallel else 1

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Gather every `cp` rank's rows in rank order, with the gradient that the trainer's reduction needs."""
        if self.cp is None:
            return rows
        return (gather_for_one_loss if self.summed_gradients else gather_rows)(rows, counts, self.cp)
