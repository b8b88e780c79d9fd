"""What a rollout engine needs in order to hold one prompt and its completions."""

from math import ceil

from vlkernels.layout.rules import divisors
from vlkernels.planner.run import BF16, RunSpec
from vlkernels.planner.weights import frozen_bytes

_LENGTH_STEP = 1024
_SPARE_TOKENS = 256  # prompts differ in their text, and templates by a few tokens


def context_length(run: RunSpec) -> int:
    rounded = ceil((run.sample_tokens + _SPARE_TOKENS) / _LENGTH_STEP) * _LENGTH_STEP
    return max(run.sample_tokens, min(rounded, run.model.context))


def engine_min_bytes(run: RunSpec, tp: int) -> float:
    """Size what an engine needs on each GPU: the weights, the KV cache of one full context, and a video's features."""
    model = run.model
    cache = 2 * model.attention_layers * context_length(run) * model.head_size * max(1, model.kv_heads // tp)
    features = (1 + model.tower.deepstack) * run.prompt.video_tokens * model.width if model.tower else 0
    return frozen_bytes(run) / tp + BF16 * (cache + features)


def engine_tp_sizes(run: RunSpec) -> list[int]:
    """List the tensor-parallel sizes that stay inside a node."""
    return [size for size in divisors(min(run.gpus, run.gpus_per_node)) if run.model.heads % size == 0]


def command_engine_tp(run: RunSpec) -> int:
    return engine_tp(run) or engine_tp_sizes(run)[-1]  # the largest, if none is enough


def engine_tp(run: RunSpec) -> int | None:
    """Return the smallest TP size at which the engine fits its share, or a whole GPU if it is not colocated."""
    room = (run.engine_share or 1) * run.usable_bytes
    return next((size for size in engine_tp_sizes(run) if engine_min_bytes(run, size) <= room), None)
