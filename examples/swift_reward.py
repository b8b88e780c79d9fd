"""`--reward_funcs direction`, for the dataset that swift_clips.py writes. Pass this file in `--external_plugins`."""

import re
from typing import Any

from swift.rewards import ORM, orms


class Direction(ORM):
    """1 if a completion names the right direction and no other."""

    def __call__(self, completions: list[str], solution: list[str], **_: Any) -> list[float]:
        named = [set(re.findall(r"\b(left|right|up|down)(?:wards?)?\b", text.lower())) for text in completions]
        return [float(words == {answer}) for words, answer in zip(named, solution, strict=True)]


orms["direction"] = Direction
