"""The one line that says what is on and what it saved, and the warning when it saved nothing."""

import logging
from collections.abc import Callable

from vlkernels.training.packs import Plan

Say = Callable[[str], object]


class SharingLog:
    """Reports what sharing saves. Make one for a run. Each of its messages is given once.

    Args:
        what: where packs are on, as in "verl's FSDP2 engine".
        cure: what the user can change so that a group reaches one rank in one step.
        info, warn: the trainer's logger's methods. On ranks that are to stay silent, pass ones that do nothing.
    """

    def __init__(self, what: str, cure: str, info: Say, warn: Say) -> None:
        self._what, self._fix, self._info, self._warn = what, cure, info, warn
        self._said = self._warned = False
        self.tokens = self.saved = 0  # of all the plans so far, on this data-parallel rank

    @classmethod
    def to_logger(cls, what: str, fix: str, logger: logging.Logger, speaks: bool) -> "SharingLog":
        """Make one that writes to `logger`, at the debug level on a rank that is not the one that `speaks`."""
        info, warn = (logger.info, logger.warning) if speaks else (logger.debug, logger.debug)
        return cls(what, fix, info, warn)

    def note(self, plan: Plan, group_size: int | None = None) -> None:
        """Count a plan. `group_size` is the trainer's completions per prompt; 1 turns the warning off."""
        packs = [pack for pack in plan.packs if pack.rows]
        if not packs:
            return
        rows = [row for pack in packs for row in pack.rows]
        tokens = sum(plan.samples[row].length for row in rows)
        saved = tokens - sum(pack.tokens for pack in packs)
        self.tokens, self.saved = self.tokens + tokens, self.saved + saved
        if not self._said:
            self._said = True
            over = f", each over {plan.cp_size} context-parallel ranks" if plan.cp_size > 1 else ""
            self._info(
                f"vlkernels is on in {self._what}: {len(rows)} rows run as {len(packs)} "
                f"pack{'s' * (len(packs) > 1)}{over}, and sharing saved {saved:,} of their {tokens:,} tokens"
                + _slowest_rank(plan)
            )
        prompt_runs = sum(len(set(plan.groups[pack.rows])) for pack in packs)
        if prompt_runs < len(rows) or group_size == 1 or self._warned:
            return
        self._warned = True
        if len(set(plan.groups[rows])) == len(rows):
            self._warn(f"vlkernels: sharing saves nothing, because the groups arrive split; {self._fix}")
        else:
            self._warn(
                "vlkernels: sharing saves nothing, because two rows of a group do not fit in one pack; raise the "
                "activation budget or the context-parallel size"
            )


def _slowest_rank(plan: Plan) -> str:
    """Compare the rank that the step waits for with the best that a trainer could do alone, if there are several."""
    if len(plan.by_rank) <= plan.cp_size:
        return ""
    slowest, share = max(sum(sizes.packs) for sizes in plan.by_rank), plan.unshared_tokens
    return f"; the slowest rank runs {slowest:,} tokens, where an even share without sharing is {share:,.0f}"
