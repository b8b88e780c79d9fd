"""What an adapter checks before it changes anything in its host."""

import inspect
import pkgutil
import warnings
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.version import Version


@dataclass(frozen=True)
class Host:
    distribution: str
    tested: tuple[str, ...]  # "0.33" stands for every 0.33.x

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

    def require(self, *hooks: str) -> list[Any]:
        """The object at each dotted path, such as "package.module.Class.method". Importing is all that it does."""
        found = []
        for hook in hooks:
            try:
                found.append(pkgutil.resolve_name(hook))
            except (ImportError, AttributeError) as error:
                raise self.lacks(f"{hook} ({error})") from error
        return found

    def require_function(self, hook: str, arguments: str) -> Any:
        """As `require`, for a function that must take exactly these arguments, such as "self, x"."""
        (function,) = self.require(hook)
        if ", ".join(inspect.signature(function).parameters) != arguments:
            raise self.lacks(f"{hook}({arguments})")
        return function

    def lacks(self, hook: str) -> ImportError:
        """The error for a hook that is gone, or has changed."""
        return ImportError(f"vlkernels needs {hook}, which {self._installed()} lacks; {self._versions_that_work()}")

    def _installed(self) -> str:
        return f"{self.distribution} {self.version or '(no installed version found)'}"

    def _versions_that_work(self) -> str:
        return f"the versions of {self.distribution} that work are {', '.join(self.tested)}"
