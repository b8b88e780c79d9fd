"""A reward for questions with one short answer, in the forms that trainers call."""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from numbers import Real

import numpy as np

__all__ = ["answer_reward", "compute_score"]

Completion = str | Sequence[Mapping[str, object]]

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL | re.IGNORECASE)
_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("“”„«»「」『』", '"')
    | dict.fromkeys("\u2010\u2013\u2212", "-")
    | {"。": ".", "।": ".", "【": "[", "】": "]", "\u2044": "/"}
)
# NFKC would turn 2² into 22.
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<circle>", "<font>")
# Each matches an answer inside something that is no part of it.
_WRAPPINGS = [
    re.compile(pattern)
    for pattern in (
        r"""(?P<quote>["'`*])(?P<inner>.+)(?P=quote)""",
        r"\((?P<inner>[^,]+)\)",  # with a comma it is an interval or a tuple
        r"\[(?P<inner>[^,]+)\]",
        r"(?P<inner>[^\W\d])\)",  # an option's letter
        r"(?P<inner>.*[^\d.])\.+",
        r"(?P<inner>.*\d)\.",  # more dots would continue the digits
        r"(?P<inner>.*[^\d)!])(?<!\b[a-z])!+",  # but not a factorial
    )
]
_OPTION = re.compile(r"\(?(?P<letter>[A-J]|[a-j](?=[.):] ))[.):、]\s*(?P<text>(?![A-Z]\.)\S.*)", re.DOTALL)
_OTHER_OPTION = re.compile(r"(^|[\s,;/(])[A-Ea-e][.):]\s+\S|(^|\b(or|and)\s+|[,/]\s*)\(?[A-J]\b(?!\s+\w)")
_LIST = re.compile(r"([(\[{])(.*,.*)([)\]}])")
_DIGITS = r"\d{1,100}"
_NUMBER = re.compile(
    rf"[-+]?({_DIGITS}/[1-9]\d{{0,99}}|[1-9]\d{{0,2}}(,\d{{3}}){{1,30}}(\.{_DIGITS})?"
    rf"|({_DIGITS}|({_DIGITS})?\.{_DIGITS})(e[-+]?\d\d?)?)"
)


def answer_reward(
    completions: Sequence[Completion],
    solution: Sequence[object] | None = None,
    prompts: Sequence[Completion] | None = None,
    thought_is_open: Sequence[bool] | None = None,
    **_: object,
) -> list[float | None]:
    """Gives 1 if a completion's answer is the row's `solution`, and else 0. A row without a solution is not scored.

    The answer is in the last `<answer>` tags outside any thought, or is all that follows the last thought. Case,
    spacing, Unicode's variant forms, and the quotes, brackets and full stop around it do not count. The brackets of
    an interval or a tuple do. Numbers count by value, so `1,000`, `1e3` and `2000/2` are equal. If the answer has
    a `\\boxed{}`, only the last one counts. An option's letter stands for the option, so `B. red` is right for `B`.
    A solution that is a list of texts accepts any of them.

    Some chat templates open a thought themselves. Our TRL trainer tells of that in `thought_is_open`. Another trainer
    shows it only if its prompts are templated text; otherwise a completion without `</think>` is taken as spoken.
    """
    if solution is None:
        raise ValueError("answer_reward needs a dataset column named solution; add it, or use a reward of your own")
    opened = [isinstance(prompt, str) and prompt.rstrip().endswith("<think>") for prompt in prompts or ()]
    rows = zip(thought_is_open or opened or [False] * len(completions), completions, solution, strict=True)
    return [_score(_reply(completion, is_open), right) for is_open, completion, right in rows]


def compute_score(solution_str: str, ground_truth: object, **_: object) -> float:
    """Gives the same for verl, as `reward.custom_reward_function.path=pkg://vlkernels.integrations.rewards`."""
    return _score(solution_str, ground_truth) or 0.0


def _reply(completion: Completion, thought_is_open: bool) -> str:
    """Gives the model's last words, with the opening of its thought if the prompt supplied that."""
    if isinstance(completion, str):
        return "<think>" * thought_is_open + completion
    last = completion[-1]
    if last.get("role", "assistant") != "assistant":
        return ""
    is_parsed = any(last.get(key) is not None for key in ("reasoning_content", "thinking"))  # TRL split it off
    return "<think>" * (thought_is_open and not is_parsed) + str(last.get("content") or "")


def _score(reply: str, solution: object) -> float | None:
    if solution is None or (isinstance(solution, float) and solution != solution):  # a table's empty cell is NaN
        return None
    if isinstance(solution, Mapping):
        raise ValueError(
            f"a solution must be one text, one number or a list of those, got {solution!r}; "
            "name the answer's column in solution_column, or use a reward of your own"
        )
    if isinstance(solution, np.ndarray):  # a list, as pandas reads it
        return _score(reply, solution.tolist())
    # Several numbers are one answer, such as an interval.
    if isinstance(solution, list | tuple) and (len(solution) < 2 or not all(isinstance(one, Real) for one in solution)):
        return max((score for one in solution if (score := _score(reply, one)) is not None), default=None)
    said, right = _unboxed(_answer(reply)), _unboxed(_answer(str(solution)))
    if _value(right) == "":
        return None
    return float(_value(right) in (_value(said), _option_letter(said)) or _value(said) == _option_letter(right))


def _option_letter(answer: str) -> str | None:
    """Gives the letter of an option that is written with its text, unless that text goes on to another option."""
    option = _OPTION.fullmatch(unicodedata.normalize("NFKC", answer).replace("*", "").strip())
    return None if option is None or _OTHER_OPTION.search(option["text"]) else option["letter"].lower()


def _unboxed(answer: str) -> str:
    """Gives what the last `\\boxed{}` holds, without LaTeX's ways to write text and fractions, or else all."""
    _, box, rest = answer.rpartition("\\boxed{")
    if not box:
        return answer
    depths = accumulate((character == "{") - (character == "}") for character in rest)
    inside = rest[: next((place for place, depth in enumerate(depths) if depth < 0), 0)]  # empty if it was cut off
    inside = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", inside)
    return re.sub(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", inside.strip()).replace("\\%", "%")


def _answer(text: str) -> str:
    """A thought may have been opened by the chat template, or cut off before its end."""
    *closed, last = text.split("</think>")
    spoken = [part.partition("<think>")[0] for part in closed if "<think>" in part] + [last.partition("<think>")[0]]
    tagged = [answer for part in spoken for answer in _TAGGED.findall(part)]
    return tagged[-1] if tagged else "" if "<think>" in last else last


def _value(answer: str) -> Hashable:
    """Gives equal values for answers that differ only in how they are written."""
    text = " ".join("".join(map(_plain_form, re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", answer))).split())
    while wrapped := next(filter(None, (wrapping.fullmatch(text) for wrapping in _WRAPPINGS)), None):
        text = wrapped["inner"].strip()
    text = unicodedata.normalize("NFD", unicodedata.normalize("NFD", text).casefold())
    if items := _LIST.fullmatch(text):
        return items[1], *(_number_or_text(item.strip()) for item in items[2].split(",")), items[3]
    return _number_or_text(text)


def _plain_form(character: str) -> str:
    if unicodedata.category(character) == "Cf":  # invisible, like a zero-width space
        return ""
    if unicodedata.decomposition(character).startswith(_MEANINGFUL_FORMS):
        return character
    return unicodedata.normalize("NFKC", character).translate(_PUNCTUATION)


def _number_or_text(text: str) -> int | float | str:
    """Whole numbers stay exact. The others are rounded as a dataset's floats are."""
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER.fullmatch(digits):
        return re.sub(r" (?=\W)|(?<=\W) ", "", text)
    number = Fraction(digits.replace(",", "")) / (100 if text.endswith("%") else 1)
    return int(number) if number.denominator == 1 else float(number)
