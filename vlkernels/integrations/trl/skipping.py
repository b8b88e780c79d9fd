"""Leaving out a row whose file cannot be read. It keeps its place in TRL's batch, with no reward and no loss."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from trl.trainer.utils import is_async_callable

Reward = Callable[..., Any]


def without_rows(reward: Reward, is_skipped: Sequence[bool]) -> Reward:
    """Return a reward function that shows `reward` only the other rows, and gives the skipped ones 0.

    A reward model reads text alone, and may have to run on every rank, so it stays as it is.
    """
    if isinstance(reward, nn.Module):
        return reward
    kept = [row for row, skipped in enumerate(is_skipped) if not skipped]

    def spread(values: Sequence[object], filler: object) -> list[object]:
        if len(values) != len(kept):
            raise ValueError(f"a reward function gave {len(values)} values for {len(kept)} completions; give one each")
        by_row = dict(zip(kept, values, strict=True))
        return [by_row.get(row, filler) for row in range(len(is_skipped))]

    def narrowed(columns: dict[str, Any]) -> dict[str, Any]:
        lists = {name: [value[row] for row in kept] for name, value in columns.items() if isinstance(value, list)}
        return (
            columns | lists | {"log_extra": lambda column, values: columns["log_extra"](column, spread(values, None))}
        )

    def call(**columns: Any) -> list[object]:
        return spread(reward(**narrowed(columns)) if kept else [], 0.0)

    async def call_async(**columns: Any) -> list[object]:
        return spread(await reward(**narrowed(columns)) if kept else [], 0.0)

    return call_async if is_async_callable(reward) else call
