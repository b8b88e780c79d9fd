"""What differs between the trainers that run verl's engines, and the logger that they share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from vlkernels.frameworks.framework import Framework
from vlkernels.frameworks.wrapping import Function

if TYPE_CHECKING:
    from tensordict import TensorDict

# Takes a loss and a micro-batch. If that loss is a weighted sum of the losses that each row would have as a micro-batch
# by itself, it returns the weights, and otherwise None.
RowWeights = Callable[[Function, "TensorDict"], list[float] | None]

logger = logging.getLogger("vlkernels.verl")
logger.setLevel(logging.INFO)  # verl sets the root's level to WARNING


@dataclass(frozen=True)
class TrainerInfo:
    name: str
    verl: Framework  # the releases of verl that it has been tested on
    use_fsdp2: str  # each of these is a fix, in the trainer's own flags
    use_bridge: str
    keep_groups: str
    row_weights: RowWeights


@cache
def say_not_shared(reason: str) -> None:
    """Warn once, though the actor and its reference may both have the reason."""
    logger.warning(f"vlkernels: prompts are not shared, because {reason}")
