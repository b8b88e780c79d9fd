"""A reward for questions with one short answer, in the forms that trainers call."""

import re
from collections.abc import Sequence
from typing import Any

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL | re.IGNORECASE)


def answer_reward(completions: Sequence[Any], solution: Sequence[Any] | None = None, **_: Any) -> list[float | None]:
    """1 if a completion's answer is the row's `solution`, and else 0. A row without a solution is not scored.

    The answer is in the last `<answer>` tags, or is all that follows any `</think>`. Case, spacing, and the quotes,
    brackets and full stop around it do not count.
    """
    if solution is None:
        raise ValueError("answer_reward needs a dataset column named solution; add it, or use a reward of your own")
    texts = [one if isinstance(one, str) else one[-1].get("content") or "" for one in completions]
    return [
        None if right is None else float(_answer(text) == _answer(str(right)))
        for text, right in zip(texts, solution, strict=True)
    ]


def compute_score(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """The same for verl, as `reward.custom_reward_function.path=pkg://vlkernels.integrations.rewards`."""
    return float(_answer(solution_str) == _answer(str(ground_truth)))


def _answer(text: str) -> str | float:
    answer = (_TAGGED.findall(text) or [text.rpartition("</think>")[2]])[-1]
    answer = " ".join(answer.casefold().split()).lstrip("\"'`*([ ").rstrip("\"'`*)].! ")
    return float(answer) if re.fullmatch(r"[-+]?\d*\.?\d+", answer) else answer
