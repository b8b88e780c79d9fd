"""`answer_reward` gives 1 for the solution however it is written, and never for what only looks like it."""

import pytest

from vlkernels.integrations.rewards import answer_reward, compute_score

RIGHT = [
    ("Left.", "left"),
    ('**"Left!"**', "left"),
    ("b)", "B"),
    ("b", "<answer>B</answer>"),
    ("b", ["B"]),
    ("so <answer> LEFT </answer>", "left"),
    ("<think>up?</think> (left)", "left"),
    ("<think>Maybe <answer>A</answer>. No.</think>B", "B"),
    ("Maybe <answer>A</answer>. No.</think>B", "B"),
    ("<answer>A</answer><think>Or <answer>B</answer>?</think>", "A"),
    ("[0,1).", "[0, 1)"),
    ("(0.50, 2.0)", "(1/2, 2)"),
    ("[3.5, 7]", [3.5, 7.0]),
    ("x + 1", "x+1"),
    ("5!", "5!"),
    ("2.0", 2),
    ("2.", 2),
    ("0.00001", 0.00001),
    ("1E3", "1,000"),
    ("1,234.5", 1234.5),
    ("1/3", 1 / 3),
    ("½", 0.5),
    ("50 %", "50.0%"),
    ("\u22122", -2),
    ("\uff11\uff12", 12),
    ("٣", 3),
    ("0", 0),
    ("False", False),
    ("<answer>跳舞。</answer>", "跳舞"),
    ("「跳舞」\uff01", "跳舞"),
    ("\uff08\uff21\uff09", "a"),
    ("CAFE\u0301", "café"),
    ("\u1112\u1161\u11ab", "한"),
    ("“don\u2019t”", "don't"),
    ("turn\u00a0left\u200b", "turn left"),
    ("STRASSE", "straße"),
    ("<answer>A. red</answer>", "A"),
    ("**(B) A cat jumps.**", "<answer>B</answer>"),
    ("c) John F. Kennedy", "C"),
    ("D", "D. the blue one"),
    ("So it is \\boxed{A}", "A"),
    ("Not \\boxed{1} but $\\boxed{\\frac{1}{2}}$.", 0.5),
    ("<answer>\\boxed{\\text{B. red}}</answer>", "B"),
    ("x^{2}", "so \\boxed{x^{2}}"),
    ("Kitten", ["cat", "kitten"]),
    ("2.0", ["two", 2]),
    ("[1, 2]", [[3, 4], [1, 2]]),
]
WRONG = [
    ("not left", "left"),
    ("<think>Maybe <answer>A</answer>. No.</think>B", "A"),
    ("Maybe <answer>A</answer>. No.</think>B", "A"),
    ("<think>Maybe <answer>A</answer>, or", "A"),
    ("<think>No.</think><think><answer>A</answer>", "A"),
    ("(0, 1]", "[0, 1)"),
    ("(0, 1)", "[0, 1]"),
    ("0, 1", "[0, 1)"),
    ("5!", "5"),
    ("n!", "n"),
    ("f'", "f"),
    ('5"', "5"),
    ("A*", "A"),
    ("0.3...", 0.3),
    ("-2", 2),
    (".5", 5),
    ("50%", 50),
    ("2²", 22),
    ("1½", 5.5),
    ("0,500", 500),
    ("1/0", 0),
    ("9007199254740993", 9007199254740992),
    ("1e999999999", 1),
    pytest.param("9" * 5000, 9, id="5000 digits"),
    ("cafe", "café"),
    ("A cat", "A"),
    ("B. red", "A"),
    ("A. red B. blue", "A"),
    ("A) or B)", "A"),
    ("A. red, or C", "A"),
    ("A. Smith", "A. Lincoln"),
    ("e.g. a cat", "E"),
    ("A.I. does it", "A"),
    ("<think>\\boxed{A}</think>B", "A"),
    ("\\boxed{A} or \\boxed{B}", "A"),
    ("\\boxed{A", "A"),
    ("dog", ["cat", "kitten"]),
    ("3.5", [3.5, 7.0]),
]


@pytest.mark.parametrize(("said", "solution"), RIGHT)
def test_the_solution_written_otherwise(said, solution):
    assert answer_reward([said, [{"role": "assistant", "content": said}]], [solution] * 2) == [1, 1]
    assert compute_score(said, solution, extra_info={}) == 1


@pytest.mark.parametrize(("said", "solution"), WRONG)
def test_what_only_looks_like_the_solution(said, solution):
    assert answer_reward([said], [solution]) == [0]
    assert compute_score(said, solution) == 0


def test_a_thought_that_the_prompt_opened():
    said = ["Maybe <answer>A</answer>, or", "Yes.</think> <answer>A</answer>"]
    assert answer_reward(said, ["A", "A"], prompts=["Which? <think>\n"] * 2) == [0, 1]


def test_a_tools_output_is_not_the_answer():
    assert answer_reward([[{"role": "assistant", "content": ""}, {"role": "tool", "content": "4"}]], [4]) == [0]


@pytest.mark.parametrize("missing", [None, float("nan"), " ", []])
def test_a_row_without_a_solution_is_not_scored(missing):
    assert answer_reward([str(missing)], [missing]) == [None]
    assert compute_score(str(missing), missing) == 0


def test_solutions_that_cannot_be_scored_are_refused():
    with pytest.raises(ValueError, match="column named solution"):
        answer_reward(["cat"])
    for solution in ([{"text": "cat"}], {"text": "cat"}):
        with pytest.raises(ValueError, match="a solution must be one text"):
            answer_reward(["cat"], [solution])
