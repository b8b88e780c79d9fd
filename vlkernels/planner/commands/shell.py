"""What the trainers' commands have in common."""

import shlex
from collections.abc import Iterator, Mapping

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


def lora_targets(run: RunSpec) -> Iterator[str]:
    """Yield the linear modules that get adapters, by Transformers' names."""
    yield from ("q_proj", "k_proj", "v_proj", "o_proj")
    if run.model.recurrent:
        yield from run.model.recurrent.linear_modules
    if not run.model.experts:
        yield from ("gate_proj", "up_proj", "down_proj")
    if run.train_tower and run.model.tower:
        yield from run.model.tower.linear_modules
