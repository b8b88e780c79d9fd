"""python -m benchmarks.survey [MODEL_TYPE ...] [--check] [--write]

Each architecture is built twice: with its own windows and other thresholds, and with those set below the sequences'
lengths. Its log-probs and every gradient are compared with its own forward, one sample at a time, in fp32.
"""

import argparse
import json
import os
import re
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["HF_HUB_OFFLINE"] = "1"  # some architectures would look for kernels or sub-configs there

import torch
import transformers as tf
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers.models.auto import modeling_auto

import vlkernels as vlk
from benchmarks.survey.shrinking import image_prompt, small_config
from instruments.generic_models import without_zeros
from vlkernels.backends.transformers.reference import sample_inputs

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "benchmarks/results/survey.json", ROOT / "docs/architectures.md"
TOLERANCE, FEWEST_EXACT, MOST_PARAMETERS = 1e-4, 60, 30e6
EXACT, REFUSED, WRONG, UNBUILT = "exact", "refused", "WRONG", "not built"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def build(model_type: str, low_thresholds: bool) -> Any:
    with suppress(Exception):
        return _build(model_type, low_thresholds, full_depth=False)
    return _build(model_type, low_thresholds, full_depth=True)


def _build(model_type: str, low_thresholds: bool, full_depth: bool) -> Any:
    config = partial(small_config, model_type, low_thresholds, full_depth)
    has_images = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kind = tf.AutoModelForImageTextToText if has_images else tf.AutoModelForCausalLM
    with torch.device("meta"):
        if (size := kind.from_config(config()).num_parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    return without_zeros(kind.from_config(config(), dtype=torch.float32)).eval()


def values_and_gradients(model: Any, logprobs: torch.Tensor) -> dict[str, torch.Tensor]:
    model.zero_grad()
    (logprobs * torch.linspace(0.5, 1.5, len(logprobs))).sum().backward()
    return {"log-probs": logprobs.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def stock_logprobs(model: Any, prompt: dict[str, Any], completion: torch.Tensor) -> torch.Tensor:
    """From all the logits, since not every model takes `logits_to_keep`."""
    logits = model(**sample_inputs(prompt, completion), use_cache=False).logits[0, -len(completion) - 1 : -1]
    return logits.log_softmax(-1).gather(1, completion[:, None])[:, 0]


def compare(model: Any, prompts: list[dict[str, Any]]) -> Outcome:
    """An error in fp32 is looked at again in float64, since it may be the reference's.

    A ReLU's input may round to the other side of zero, and the stock delta rule's gradient for its decay loses digits.
    """
    groups = [list(torch.randint(3, 190, (3, 7))) for _ in prompts]
    outcome = _compare(model, prompts, groups)
    if outcome.verdict != WRONG:
        return outcome
    wide = deepcopy(model).double()
    wide.set_experts_implementation("eager")  # the grouped product has no float64
    with _StayingInFloat64():
        again = _compare(wide, prompts, groups)
    return (
        Outcome(EXACT, f"{again.detail} in float64; in fp32, {outcome.detail}") if again.verdict == EXACT else outcome
    )


class _StayingInFloat64(TorchFunctionMode):
    """Transformers casts to fp32 where it wants precision, which would take it from a model in float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda one: torch.float64 if one is torch.float32 else one, (args, kwargs or {}))
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs)


def _compare(model: Any, prompts: list[dict[str, Any]], groups: list[list[torch.Tensor]]) -> Outcome:
    try:
        rows = [
            stock_logprobs(model, prompt, one) for prompt, group in zip(prompts, groups, strict=True) for one in group
        ]
        expected = values_and_gradients(model, torch.cat(rows))
        assert all(value.isfinite().all() for value in expected.values()), "its own results are not finite"
    except Exception as error:
        return Outcome(UNBUILT, first_line(error))
    try:
        found = values_and_gradients(model, vlk.completion_logprobs(vlk.patch(model), prompts, groups).flatten())
    except Exception as error:
        is_ours = isinstance(error, ValueError | TypeError) and raised_by_us(error)
        return Outcome(REFUSED if is_ours else WRONG, getattr(error, "reason", None) or first_line(error))
    finally:
        if "_vlkernels" in vars(model):
            vlk.unpatch(model)
    # A gradient that is zero but for rounding, as a key's bias has, is measured against the others' size.
    floor = 1e-3 * max(float(value.norm()) for name, value in expected.items() if name != "log-probs")
    errors = {
        name: float((found.get(name, 0) - expected.get(name, 0)).norm()) / max(float(want.norm()), floor)
        for name, want in (found | expected).items()
    }
    worst = max(errors, key=lambda name: torch.tensor(errors[name]).nan_to_num(torch.inf))
    return (
        Outcome(EXACT, f"{errors[worst]:.0e}")
        if errors[worst] <= TOLERANCE
        else Outcome(WRONG, f"{worst}: {errors[worst]}")
    )


def raised_by_us(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_globals["__name__"].startswith("vlkernels.")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def survey(model_type: str) -> dict[str, Outcome]:
    outcomes = {}
    for case, low_thresholds in (("text", False), ("past its thresholds", True)):
        try:
            model = build(model_type, low_thresholds)
        except Exception as error:
            return outcomes | {case: Outcome(UNBUILT, first_line(error))}
        rows = [torch.randint(3, 190, (1, length)) for length in (21, 34)]
        texts = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in rows]
        outcomes[case] = compare(model, texts)
        if outcomes[case].verdict != EXACT:
            break
        if case == "text" and model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            prompt = image_prompt(model, texts[0]["input_ids"][0])
            outcomes["image"] = compare(model, [prompt, texts[1]]) if prompt else Outcome(UNBUILT, "no layout fits")
    return outcomes


def listing(results: dict[str, dict[str, Outcome]]) -> str:
    """The tables of the manual's page."""
    exact, refused = defaultdict(list), defaultdict(list)
    for name, outcomes in sorted(results.items()):
        text, image = outcomes["text"], outcomes.get("image")
        limited = "†" * (outcomes.get("past its thresholds", text).verdict == REFUSED)
        if text.verdict == EXACT:
            titles = {
                EXACT: "Text and images",
                REFUSED: "Text; images are refused",
                UNBUILT: "Text; no image was tried",
            }
            exact[titles[image.verdict] if image else "Text models"].append(f"`{name}`{limited}")
        elif text.verdict == REFUSED:
            reason = re.sub(r"^\w+Error: |;.*| \(.*\)| by [\d.e+-]+(?= from)", "", text.detail)
            refused[re.sub("^vlkernels", "it", reason)].append(f"`{name}`")
    unbuilt = [f"`{name}`" for name, outcomes in sorted(results.items()) if outcomes["text"].verdict == UNBUILT]

    def table(title: str, rows: dict[str, list[str]]) -> list[str]:
        ordered = sorted(rows.items(), key=lambda row: -len(row[1]))
        cells = [f"| {key[0].upper()}{key[1:]} | {', '.join(names)} |" for key, names in ordered]
        return [f"## {title} ({sum(map(len, rows.values()))})", "", "| | `model_type` |", "|---|---|", *cells, ""]

    heading = [f"These are the architectures of transformers {tf.__version__}.", ""]
    rest = [f"## Not built small ({len(unbuilt)})", "", ", ".join(unbuilt), ""]
    return "\n".join([*heading, *table("Exact", exact), *table("Refused", refused), *rest])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--check", action="store_true", help=f"fail if any is wrong, or under {FEWEST_EXACT} are exact")
    parser.add_argument("--write", action="store_true", help=f"rewrite {RESULTS.name} and the tables of {PAGE.name}")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)

    mappings = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    results = {}
    for name in options.model_types or sorted({*mappings[0], *mappings[1]}):
        results[name] = survey(name)
        print(name, *(f"{case}: {' '.join(outcome)}" for case, outcome in results[name].items()), sep=" | ", flush=True)
    wrong = [name for name, outcomes in results.items() if any(one.verdict == WRONG for one in outcomes.values())]
    verdicts = [outcomes["text"].verdict for outcomes in results.values()]
    print(*(f"{verdicts.count(each)} {each}" for each in (EXACT, REFUSED, UNBUILT)), f"wrong: {wrong}", sep=", ")
    if options.check and (wrong or verdicts.count(EXACT) < FEWEST_EXACT):
        sys.exit(1)
    if options.write:
        lines = (f"{json.dumps(name)}: {json.dumps(outcomes)}" for name, outcomes in results.items())
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        PAGE.write_text(PAGE.read_text().partition("These are the architectures")[0] + listing(results))


if __name__ == "__main__":
    main()
