"""What differs between the trainers that run verl's engines, and how they all speak."""

import logging
from dataclasses import dataclass
from functools import cache

from vlkernels.frameworks import environment
from vlkernels.frameworks.hooks import Host

logger = logging.getLogger("vlkernels.verl")
logger.setLevel(logging.INFO)  # verl sets the root's level to WARNING


@dataclass(frozen=True)
class Trainer:
    name: str
    verl: Host  # the releases that it has been tested on
    use_fsdp2: str  # each of these is a cure, in the trainer's own flags
    use_bridge: str
    keep_groups: str


@cache
def say_not_shared(reason: str) -> None:
    """Once, though the actor and its reference may both have the reason."""
    logger.warning(f"vlkernels: prompts are not shared, because {reason}")


def check_variables() -> None:
    """So that a bad value stops the launch, and not a worker later."""
    for read in (environment.vision_chunk, environment.pack_samples, environment.encoded_frames):
        read()
