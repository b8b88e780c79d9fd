"""What the trainers' commands have in common."""

import json
import shlex
from collections.abc import Mapping

from vlkernels.memory.checkpoint_levels import AUTO
from vlkernels.planner.run import GIB, RunSpec

REWARDS = "vlkernels.integrations.rewards"


def script(lines: list[str], command: list[str]) -> str:
    return "\n".join([*lines, " \\\n  ".join(command)])


def exports(variables: Mapping[str, object]) -> list[str]:
    return [f"export {name}={value}" for name, value in variables.items()]


def words(flags: Mapping[str, object]) -> list[str]:
    """Quote each flag with its value. A list stands for several values, or for none."""
    listed = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return [shlex.join([f"--{name}", *map(str, values)]) for name, values in listed.items()]


def our_variables(run: RunSpec) -> dict[str, object]:
    if not run.packed:
        return {}
    cap = {"VLKERNELS_PACK_SAMPLES": run.pack_samples} if run.pack_samples and run.trainer.caps_packs else {}
    return {"VLKERNELS_ENABLE": 1} | cap | budget_variable(run)


def budget_variable(run: RunSpec) -> dict[str, object]:
    budget = run.budget
    if isinstance(budget, int) and int(float(size := f"{budget / GIB:g}") * GIB) == budget:
        budget = f"{size}GiB"
    return {"VLKERNELS_ACTIVATION_BUDGET": budget} if run.packed and budget != AUTO else {}


def lora_targets(run: RunSpec) -> list[str]:
    """List the linear modules that get adapters, by Transformers' names."""
    model, targets = run.model, ["q_proj", "k_proj", "v_proj", "o_proj"]
    if model.is_generic:
        return ["all-linear"]
    if model.recurrent:
        targets += model.recurrent.linear_modules
    if not model.experts:
        targets += ["gate_proj", "up_proj", "down_proj"]
    if run.train_tower and model.tower:
        targets += model.tower.linear_modules
    return list(dict.fromkeys(targets))


def example_media(run: RunSpec) -> tuple[str, dict[str, list[str]]]:
    """Return a question with a tag for each of a row's videos and images, and the columns with their files."""
    files = {"video": ["clips/0.mp4"] * bool(run.prompt.frames), "image": ["images/0.png"] * bool(run.prompt.images)}
    tags = "".join(f"<{kind}>" for kind, paths in files.items() if paths)
    return f"{tags}Which way?", {f"{kind}s": paths for kind, paths in files.items() if paths}


def row_comments(file: str, row: Mapping[str, object], paths: str | None) -> list[str]:
    """Describe the dataset. `paths` says how its files are named, if it has any."""
    lines = [f"# Each row of {file!r} is like {json.dumps(row)}"]
    return [*lines, f"# {paths + '. ' if paths else ''}The reward is 1 for a completion that gives the row's answer."]
