"""What differs between the trainers that run verl's engines, and the logger that they share."""

import logging
from dataclasses import dataclass
from functools import cache

from vlkernels.frameworks.framework import Framework

logger = logging.getLogger("vlkernels.verl")
logger.setLevel(logging.INFO)  # verl sets the root's level to WARNING


@dataclass(frozen=True)
class TrainerInfo:
    name: str
    verl: Framework  # the releases of verl that it has been tested on
    use_fsdp2: str  # each of these is a fix, in the trainer's own flags
    use_bridge: str
    keep_groups: str


@cache
def say_not_shared(reason: str) -> None:
    """Warn once, though the actor and its reference may both have the reason."""
    logger.warning(f"vlkernels: prompts are not shared, because {reason}")
