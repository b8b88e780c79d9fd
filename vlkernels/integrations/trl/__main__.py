"""TRL's own GRPO script with this trainer: `torchrun --nproc-per-node 8 -m vlkernels.integrations.trl --help`."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from vlkernels.frameworks.requirements import require_stack
from vlkernels.integrations.trl.stack import TRL


def _flag(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass
class VlkernelsArguments:
    cp_size: int = _flag(1, "Ranks that run each pack together.")
    frames: int | None = _flag(None, "The most frames of a video.")
    sample_fps: float | None = _flag(None, "Frames to take for each second of a video.")
    max_pixels: int | None = _flag(None, "The most pixels of a frame or an image.")
    media_columns: list[str] | None = field(
        default=None, metadata={"help": "The columns whose videos and images the model sees; '' for none."}
    )
    freeze_tower: bool = _flag(False, "Train nothing in the vision tower, which then runs once for each video.")
    activation_budget: str | None = _flag(None, "What a pack may use beyond the weights on each rank, as in 36GiB.")
    offload: bool = _flag(False, "Keep checkpointed activations in CPU memory.")


def main() -> None:
    require_stack("trl")
    import trl

    from vlkernels.integrations.trl.trainer import GRPOTrainer

    script, make_parser = TRL.require("trl.scripts.grpo.main", "trl.scripts.grpo.make_parser")
    parser = trl.TrlParser((*make_parser().dataclass_types, VlkernelsArguments), prog=f"python -m {__package__}")
    *theirs, ours = parser.parse_args_and_config()
    with patch.object(trl, "GRPOTrainer", partial(GRPOTrainer, **asdict(ours))):
        script(*theirs)


if __name__ == "__main__":
    main()
