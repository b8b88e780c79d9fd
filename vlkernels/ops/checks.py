"""The check that each variant of a kernel passes before it first serves on a kind of device.

A check compares the kernel with its reference on a small input. It runs inside the registered op, where autograd,
dispatch modes and tracers see nothing of it. It uses no collective and no global random generator.

Later processes are told only what a check proves: that a kernel is right, is wrong, or crashes the device. An exception
proves none of these. A full disk, a missing compiler or a GPU without free memory may be gone by the next run.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from vlkernels.layout.transfers import has_values
from vlkernels.ops import findings

ALLOWED_ERROR_RATIO = 2.0
_OUT_OF_MEMORY = re.compile(r"out.of.memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)  # of Triton, cuBLAS and cuDNN
_HARDWARE_FAULT = re.compile(r"uncorrectable|NVLink|busy or unavailable", re.IGNORECASE)


@dataclass(frozen=True)
class Check:
    kernel: str
    variant: str  # "forward, bfloat16; ...": a short part for people, and then all that sets the variant apart
    error_ratio: float | None = None
    failure: str = ""
    crashed: bool = False  # it left the device unusable, so it is never tried again
    raised: bool = False  # it could not run, so only this process goes without it

    @property
    def summary(self) -> str:
        return self.variant.partition(";")[0]


_known: dict[tuple[str, str, torch.device], Check] = {}
_warned: set[str] = set()
_examinations: list[list[Check]] = []


def passes(kernel: str, variant: str, like: Tensor, measure: Callable[[], float]) -> bool:
    """Whether the variant may serve on `like`'s device. `measure` runs it, and gives its `error_ratio`."""
    if not has_values(like):
        return True
    if not _is_trusted(kernel, like.device):
        return False
    key = kernel, variant, like.device
    if key not in _known:
        check = _recall(*key)
        if check is None and is_capturing(like):
            return False
        _known[key] = check or _run(*key, measure)
        for examination in _examinations:
            examination.append(_known[key])
    if failure := _known[key].failure:
        _warn_once(kernel, f"its check ({_known[key].summary}): {failure}")
    return not failure


def has_failed(kernel: str) -> bool:
    """Whether any variant of it has been replaced in this process."""
    return kernel in _warned


def _is_trusted(kernel: str, device: torch.device) -> bool:
    """False if `vlkernels doctor` has set the whole kernel aside."""
    if _examinations or kernel not in findings.load(device).failed:
        return True
    _warn_once(kernel, "`vlkernels doctor`")
    return False


def is_capturing(like: Tensor) -> bool:
    return torch.compiler.is_compiling() or (like.is_cuda and torch.cuda.is_current_stream_capturing())


def error_ratio(ours: Sequence[Tensor], plain: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst error against float64, over the error that plain PyTorch makes in the same precision."""
    ratios = []
    for result, theirs, truth in zip(ours, plain, exact, strict=True):
        if result.shape != truth.shape:
            raise ValueError(f"expected shape {tuple(truth.shape)}, got {tuple(result.shape)}")
        # Where plain PyTorch is nearly exact, the yardstick is a few roundings in fp32.
        yardstick = torch.maximum((theirs - truth).abs().max(), 2e-6 * truth.abs().max())
        ratios.append(((result - truth).abs().max() / yardstick).nan_to_num(nan=torch.inf, posinf=torch.inf).item())
    return max(ratios)


@contextmanager
def examining(device: torch.device) -> Iterator[list[Check]]:
    """Inside, each variant is checked anew and joins the list. Others that had failed are checked on their next use."""
    for path in _folder(device).glob("*.json"):
        if (check := _read(path)) and check.failure and not check.crashed:
            path.unlink(missing_ok=True)
    _known.clear()
    _examinations.append([])
    try:
        yield _examinations[-1]
    finally:
        _examinations.pop()


def _run(kernel: str, variant: str, device: torch.device, measure: Callable[[], float]) -> Check:
    _wait_for(device)  # an earlier kernel's fault is not this one's
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            ratio = _with_room(measure)
        if ratio <= ALLOWED_ERROR_RATIO:
            return _remember(Check(kernel, variant, ratio), device)
        return _remember(Check(kernel, variant, failure=f"its error is {ratio:.3g} times plain PyTorch's"), device)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        # A compiler's message starts with the place and ends with the cause.
        failure = f"{type(error).__name__}: {' ... '.join(dict.fromkeys((lines[0][:200], lines[-1][:200])))}"
    try:
        _wait_for(device)
    except RuntimeError as error:
        if _OUT_OF_MEMORY.search(str(error)) or _HARDWARE_FAULT.search(str(error)):
            raise  # no kernel causes these
        _remember(Check(kernel, variant, failure=f"it crashed the device with {failure}", crashed=True), device)
        raise RuntimeError(
            f"{kernel} crashed the device in its first check ({failure}); start the program again, and another "
            f"kernel serves in its place, provided that {findings.cache_folder()} is writable"
        ) from error
    return Check(kernel, variant, failure=failure, raised=True)


def _with_room(measure: Callable[[], float]) -> float:
    """Triton, cuBLAS and cuDNN allocate outside PyTorch, whose cache may hold all the memory that is free."""
    try:
        return measure()
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
    torch.cuda.empty_cache()
    return measure()


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _warn_once(kernel: str, what: str) -> None:
    if kernel not in _warned and not _examinations:
        _warned.add(kernel)
        warnings.warn(
            f"vlkernels: {kernel} failed {what}. Another kernel serves in its place, with the same results; "
            "`vlkernels doctor` checks it again.",
            stacklevel=2,
        )


def _recall(kernel: str, variant: str, device: torch.device) -> Check | None:
    check = _read(_path(kernel, variant, device))
    return None if check is None or (_examinations and not check.crashed) else check


def _read(path: Path) -> Check | None:
    with suppress(OSError, ValueError, TypeError):
        return Check(**json.loads(path.read_bytes()))
    return None


def _remember(check: Check, device: torch.device) -> Check:
    """In a file of its own, so that ranks that start together need no lock."""
    with suppress(OSError):  # under a read-only home, each process checks for itself
        findings.write_whole(_path(check.kernel, check.variant, device), asdict(check))
    return check


def _path(kernel: str, variant: str, device: torch.device) -> Path:
    return _folder(device) / f"{kernel.replace('/', '-')}-{_digest(variant.encode())}.json"


def _folder(device: torch.device) -> Path:
    return findings.cache_folder() / "checks" / f"{findings.device_slug(device)}-{_stack_digest(device)}"


@cache
def _stack_digest(device: torch.device) -> str:
    """A checkout's kernels change without its version, so their files count too."""
    package = Path(__file__).parents[1]
    patterns = "kernels/*.py", "layout/*.py", "ops/**/*.py", "native/*.so"
    files = sorted(path for pattern in patterns for path in package.glob(pattern))
    stack = repr((findings.versions(device), os.environ.get("TRITON_INTERPRET")))
    return _digest(b"".join([stack.encode(), *map(Path.read_bytes, files)]))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
