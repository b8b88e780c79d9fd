"""The checks that an adapter makes before it changes anything in its framework."""

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.version import Version


@dataclass(frozen=True)
class Framework:
    """A trainer, engine or library, with the releases of it that have been tested."""

    distribution: str
    tested: tuple[str, ...] = ()  # "0.33" stands for every 0.33.x
    source: str = ""  # if it has no wheel, what was tested, such as "commit 624b824 of THUDM/slime"
    source_only: bool = False  # whether to name only that source, as when it carries the number of an unfit release

    @property
    def version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    @property
    def is_tested(self) -> bool:
        release = Version(self.version).release if self.version else ()
        return any(release[: len(known.release)] == known.release for known in map(Version, self.tested))

    def warn_if_untested(self) -> None:
        if not self.is_tested:
            warnings.warn(
                f"vlkernels: {self._installed()} has not been tested with this adapter; {self._versions_that_work()}",
                stacklevel=2,
            )

    def check(self, *hooks: str) -> list[Any]:
        """Do as `require` does, and then warn if the release is untested."""
        found = self.require(*hooks)
        self.warn_if_untested()
        return found

    def require(self, *hooks: str) -> list[Any]:
        """Import and return the object at each dotted path, such as "package.module.Class.method", or raise.

        A path that ends in arguments, such as "package.function(x, y)", must take exactly those.
        """
        found = []
        for hook in hooks:
            path, bracket, arguments = hook.removesuffix(")").partition("(")
            try:
                found.append(pkgutil.resolve_name(path))
            except (ImportError, AttributeError) as error:
                raise self._lacks(f"{path} ({error})") from error
            if bracket and _arguments_of(found[-1]) != arguments:
                raise self._lacks(hook)
        return found

    def _lacks(self, hook: str) -> ImportError:
        return ImportError(f"vlkernels needs {hook}, which {self._installed()} lacks; {self._versions_that_work()}")

    def _installed(self) -> str:
        return f"{self.distribution} {self.version or '(no installed version found)'}"

    def _versions_that_work(self) -> str:
        if self.source_only:
            return f"use {self.source}"
        source = f" ({self.source})" if self.source else ""
        return f"the versions of {self.distribution} that work are {', '.join(self.tested)}{source}"


def _arguments_of(function: Callable[..., object]) -> str:
    """List its arguments, without the one that Ray adds to the methods of an actor's class and of its bases."""
    return ", ".join(name for name in inspect.signature(function).parameters if name != "_ray_trace_ctx")
