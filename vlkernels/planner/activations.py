"""The activations that are the same under Megatron and FSDP2: the tower's, the chunked head's and the ring's."""

from math import ceil
from typing import NamedTuple

from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES, MAX_LAST_LAYER_SHARE, head_calls, mlp_tiles
from vlkernels.planner.layouts import RankLayout, RankWork, ulysses_size
from vlkernels.planner.run import BF16, FP32, RunSpec


class TowerActivations(NamedTuple):
    pixels: float = 0.0  # in bf16, while the tower runs
    level: float = 0.0  # of features, for all the frames that this rank encodes
    forward: float = 0.0  # the most at once, with the levels
    kept: float = 0.0  # from its forward until its backward
    backward: float = 0.0  # the most at once, with what was kept and the levels' gradients


def feature_levels(run: RunSpec) -> int:
    """Count the feature vectors that the tower gives for each token."""
    return 1 + run.prompt.tower.deepstack if run.prompt.tower else 0


class MediaCount(NamedTuple):
    """The frame pairs and images that one rank encodes for a pack."""

    number: int
    tokens: float  # of one, on average
    max_tokens: int  # of the largest


def media_count(run: RunSpec, layout: RankLayout, work: RankWork) -> MediaCount:
    prompt = run.prompt
    images = prompt.images + work.samples * run.tail_images
    if not (count := prompt.pairs + images):
        return MediaCount(0, 0, 0)
    ranks = layout.cp * (1 if run.splits_tower else layout.tp) if run.packed else 1
    mean = (prompt.video_tokens + images * prompt.image_tokens) / count
    return MediaCount(ceil(count / ranks), mean, max(prompt.pair_tokens, bool(images) * prompt.image_tokens))


def tower_activations(run: RunSpec, layout: RankLayout, work: RankWork, checkpointed: bool = True) -> TowerActivations:
    tower, (pairs, tokens, max_tokens) = run.prompt.tower, media_count(run, layout, work)
    if tower is None or not pairs:
        return TowerActivations()
    merged = tower.merge**2
    at_once = min(pairs, max(1, DEFAULT_CHUNK_PATCHES // (merged * tokens))) if run.packed else pairs
    patches, levels = merged * max(at_once * tokens, max_tokens), feature_levels(run)
    pixels, hidden, wide = (BF16 * patches * width for width in (tower.patch_width, tower.width, tower.mlp_width))
    level = BF16 * pairs * tokens * run.model.width

    # Stock rotates q and k in fp32, with six copies alive, and holds its position embedding in fp32.
    working = 5 * hidden + tower.mlp_matrices * wide if run.packed else 19 * hidden
    forward = working + (levels if run.packed else levels - 1) * level
    if not run.train_tower:
        return TowerActivations(pixels, level, forward)
    block = 11 * hidden + (2 * tower.mlp_matrices - 2) * wide  # what one saves for backward
    saved = pixels + 3 * levels * hidden + tower.depth * (hidden if checkpointed or run.packed else block)
    kept = 0 if at_once < pairs else saved  # one of several chunks is run again in backward
    return TowerActivations(pixels, level, kept + forward, kept, saved + block + 2 * wide + levels * level)


def last_layer_share(run: RunSpec, work: RankWork) -> float:
    """Return the share of a pack's tokens with which the last layer goes on once it has the keys and values."""
    share, model = work.loss_tokens / work.tokens, run.model
    skips_tokens = run.fused and not run.trainer.on_megatron and model.attends(model.layers - 1)
    return share if skips_tokens and share < MAX_LAST_LAYER_SHARE else 1


def mlp_tile_count(run: RunSpec, layout: RankLayout, work: RankWork) -> int:
    """Count the tiles in which a checkpointed layer runs its MLP."""
    model = run.model
    widest = model.experts_per_token * model.width if model.experts else model.mlp_width
    return mlp_tiles(work.tokens / layout.cp, widest) if run.fused and not run.trainer.on_megatron else 1


def chunked_head(tokens: float, vocabulary: float, gradient_bytes: float) -> tuple[float, float]:
    """Size one chunk's logits with their gradient, and the weight's gradient as the chunks sum it out of place."""
    calls = head_calls(tokens, vocabulary)
    return 2 * BF16 * vocabulary * tokens / calls, gradient_bytes * (3 if calls > 1 else 1)


def attention_backward_bytes(run: RunSpec, layout: RankLayout, tokens: float) -> float:
    """Size the gradients and the blocks in transit, on a rank that holds `tokens`."""
    model, ulysses = run.model, ulysses_size(run, layout)
    queries = tokens * model.q_width / layout.tp
    block = 2 * tokens * model.head_size * max(model.kv_heads // layout.tp, ulysses)
    if layout.cp == ulysses:
        return BF16 * (2 * queries + block) + (ulysses > 1) * BF16 * (queries + block)
    return (BF16 + FP32) * queries + (2 * BF16 + 3 * FP32) * block  # the ring sums in fp32
