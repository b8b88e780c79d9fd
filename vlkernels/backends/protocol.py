"""What a trainer asks of a model, whichever library runs it."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class LengthLimit:
    """The longest sequence on which a model is plainly causal, and what changes beyond it."""

    tokens: int
    cause: str

    def reason(self, longest: int) -> str | None:
        """Say why a sequence of this length cannot run on a pack, or return None if it can."""
        if longest <= self.tokens:
            return None
        return f"a sequence has {longest:,} tokens, and past {self.tokens:,} {self.cause}"
