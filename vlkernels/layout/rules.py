"""How work is split. The runtime follows these rules and the planner predicts it, so they need no torch."""

from collections.abc import Callable
from functools import cache
from math import ceil, isqrt

DEFAULT_CHUNK_PATCHES = 8192  # in one call of the tower
MAX_LAST_LAYER_SHARE = 0.9  # a last layer that needs more of the tokens runs all: moving them costs what is saved
_HEAD_CHUNK_LOGITS = 2**26  # 441 tokens at a vocabulary of 151,936: 256 MiB in fp32
_HEAD_CHUNK_TOKENS = 1024
_MLP_TILE_VALUES = 2**26  # in one of its wide activations: 5,461 tokens at a width of 12,288


def head_calls(tokens: float, vocabulary: float) -> int:
    return max(1, ceil(tokens / max(1, min(_HEAD_CHUNK_TOKENS, _HEAD_CHUNK_LOGITS // vocabulary))))


def mlp_tiles(tokens: float, width: int) -> int:
    """Count an MLP's tiles. `width` is that of a token's widest activation."""
    return ceil(min(tokens * width / _MLP_TILE_VALUES, tokens))


def decode_tile_members(heads: int, kv_heads: int) -> int:
    """Count the sequences that read shared keys together in a decoding step. A query tile has 64 or 128 rows."""
    group = heads // kv_heads
    return max(1, (64 if group <= 4 else 128) // group)


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [size for size in range(1, isqrt(number) + 1) if number % size == 0]
    return tuple(sorted({*small, *(number // size for size in small)}))


def ulysses_sizes(world_size: int, heads: int, kv_heads: int) -> list[int]:
    """List the sizes that the head counts allow. 1 is the plain ring and `world_size` is plain all-to-all."""
    sizes = divisors(world_size)
    return [size for size in sizes if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)]


def heads_sent(world_size: int, heads: int, kv_heads: int, ulysses_size: int) -> tuple[float, float]:
    """Count the heads sent for each of a rank's tokens in a layer's forward: by all-to-all, and round the ring."""
    block = 2 * max(kv_heads, ulysses_size)
    return (2 * heads + block) * (ulysses_size - 1) / ulysses_size, block * (world_size // ulysses_size - 1)


def cheapest_ulysses_size(world_size: int, heads: int, kv_heads: int, stays_in_a_node: Callable[[int], bool]) -> int:
    """Pick the size that sends the least, of those whose groups each lie within one node."""
    allowed = filter(stays_in_a_node, ulysses_sizes(world_size, heads, kv_heads))
    return min(allowed, key=lambda size: sum(heads_sent(world_size, heads, kv_heads, size)))
