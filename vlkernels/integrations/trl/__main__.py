"""TRL's own GRPO script with this trainer: `torchrun --nproc-per-node 8 -m vlkernels.integrations.trl --help`."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TypeVar
from unittest.mock import patch

from vlkernels.data.options import RowOptions
from vlkernels.frameworks.requirements import TRL, require_packages

T = TypeVar("T")


def _flag(default: T, meaning: str) -> T:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class VlkernelsArguments(RowOptions):
    """The trainer's own arguments as flags, with those that say how rows are read."""

    cp_size: int = _flag(1, "Ranks that run each pack together.")
    prompts_per_video: int = _flag(1, "Draw the rows that show one video so many at a time, and run it once for them.")
    keep_prompts: bool = _flag(True, "Let one pass over the prompts serve the rollout and the update, where it fits.")
    skip_bad_media: bool = _flag(False, "Go on without a row whose file cannot be read, and name and count it.")
    video_cache: str = _flag("4GiB", "The CPU memory on each rank for decoded videos that may return.")
    freeze_tower: bool = _flag(False, "Train nothing in the vision tower, which then runs once for each video.")
    activation_budget: str | None = _flag(None, "What a pack may use beyond the weights on each rank, as in 36GiB.")
    offload: bool = _flag(False, "Keep checkpointed activations in CPU memory.")


def main() -> None:
    require_packages("trl")
    import datasets
    import trl

    from vlkernels.data.rows import load_splits
    from vlkernels.integrations.trl.trainer import GRPOTrainer

    script, make_parser = TRL.require("trl.scripts.grpo.main", "trl.scripts.grpo.make_parser")
    parser = trl.TrlParser((*make_parser().dataclass_types, VlkernelsArguments), prog=f"python -m {__package__}")
    *theirs, mixture, ours = parser.parse_args_and_config()

    def load_dataset(path: str, name: str | None = None, streaming: bool = False) -> object:
        """Read --dataset_name, which may also be a data file or an archive."""
        return load_splits(path, name, streaming)

    # The script has no hooks. It looks up both names when it starts.
    with (
        patch.object(trl, "GRPOTrainer", partial(GRPOTrainer, **asdict(ours))),
        patch.object(datasets, "load_dataset", datasets.load_dataset if mixture.datasets else load_dataset),
    ):
        script(*theirs, mixture)


if __name__ == "__main__":
    main()
