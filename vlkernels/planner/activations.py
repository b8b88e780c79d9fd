"""The activations that are the same under both trainers: the tower's, the chunked head's and the ring's."""

from math import ceil
from typing import NamedTuple

from vlkernels.planner.layouts import Layout, ulysses_size
from vlkernels.planner.parts import BF16, FP32
from vlkernels.planner.run import Run
from vlkernels.rules import DEFAULT_CHUNK_PATCHES, head_calls


class TowerBytes(NamedTuple):
    pixels: float = 0.0  # in bf16, while the tower runs
    level: float = 0.0  # of features, for all the frames that this rank encodes
    forward: float = 0.0  # the most at once, with the levels
    kept: float = 0.0  # from its forward until its backward
    backward: float = 0.0  # the most at once, with what was kept and the levels' gradients


def levels_of(run: Run) -> int:
    """Tensors that the tower gives for each token."""
    return 1 + run.prompt.tower.deepstack if run.prompt.tower else 0


def tower_bytes(run: Run, layout: Layout, checkpointed: bool = True) -> TowerBytes:
    prompt, tower = run.prompt, run.prompt.tower
    if tower is None:
        return TowerBytes()
    pairs = ceil(prompt.pairs / (layout.tp * layout.cp)) if run.packed else prompt.pairs
    at_once = min(pairs, max(1, DEFAULT_CHUNK_PATCHES // prompt.pair_patches)) if run.packed else pairs
    patches, levels = at_once * prompt.pair_patches, levels_of(run)
    pixels, hidden, wide = (BF16 * patches * width for width in (tower.row_width, tower.width, tower.mlp_width))
    level = BF16 * pairs * prompt.pair_tokens * run.model.width

    # Stock rotates q and k in fp32, with six copies alive, and holds its position embedding in fp32.
    working = 5 * hidden + 2 * wide if run.packed else 19 * hidden
    forward = working + (levels if run.packed else levels - 1) * level
    if not run.train_tower:
        return TowerBytes(pixels, level, forward)
    block = 11 * hidden + 2 * wide  # what one saves for backward
    saved = pixels + 3 * levels * hidden + tower.depth * (hidden if checkpointed or run.packed else block)
    kept = 0 if at_once < pairs else saved  # one of several chunks is run again in backward
    return TowerBytes(pixels, level, kept + forward, kept, saved + block + 2 * wide + levels * level)


def head_chunk_bytes(rows: float, vocabulary: float) -> float:
    """One chunk's logits and their gradient."""
    return 2 * BF16 * vocabulary * rows / head_calls(rows, vocabulary)


def attention_backward_bytes(run: Run, layout: Layout, tokens: float) -> float:
    """The gradients and the blocks in transit, for a rank that holds `tokens`."""
    model, ulysses = run.model, ulysses_size(run, layout)
    queries = tokens * model.q_width / layout.tp
    block = 2 * tokens * model.head_size * max(model.kv_heads // layout.tp, ulysses)
    if layout.cp == ulysses:
        return BF16 * (2 * queries + block) + (ulysses > 1) * BF16 * (queries + block)
    return (BF16 + FP32) * queries + (2 * BF16 + 3 * FP32) * block  # the ring sums in fp32
