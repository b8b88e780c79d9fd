"""Which kernels serve an attention call. The choice follows from the call and the device, never from earlier calls."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vlkernels.ops import checks, findings
from vlkernels.ops.attention import library_cudnn, library_flash, library_torch
from vlkernels.ops.attention.backend import Backend, Triple
from vlkernels.ops.attention.check import attention_passes
from vlkernels.ops.attention.costs import ATOMIC, cost_of, prices_of
from vlkernels.ops.attention.sliced import Library, SlicedBackend, output_dtype
from vlkernels.ops.attention.split import Prices, Split, split_spans
from vlkernels.ops.choice import HAS_TRITON, on_gpu, served
from vlkernels.ops.dtypes import sum_dtype

TRITON_HEAD_SIZES = range(16, 257)
_LIBRARIES = ("flash", "cudnn", "torch")


@dataclass(frozen=True)
class Kernel:
    name: str  # a back end's, or ATOMIC
    library: Library | None = None  # None for ours
    label: str = ""

    @property
    def backend(self) -> Backend:
        """This kernel alone."""
        if self.library is not None:
            return SlicedBackend(self.library, merge_on="torch")
        from vlkernels.ops.attention.kernels.launchers import TritonBackend

        return TritonBackend(atomic=self.name == ATOMIC)

    def passes(self, direction: str, qkv: Triple, into: torch.dtype | None) -> bool:
        into = into if self.library is None else None  # a library never accumulates
        return attention_passes(self.name, self.label, self.backend, direction, qkv, into)


def why_unsupported(name: str, q: Tensor) -> str | None:
    """Why this back end cannot serve q."""
    if name == "torch":
        return None
    if name in ("triton", ATOMIC):
        if not HAS_TRITON:
            return "needs Triton, which is not installed"
        if q.shape[-1] not in TRITON_HEAD_SIZES or q.dtype == torch.float64:
            return "needs a head size from 16 to 256, and 16 or 32 bits"
        from vlkernels.ops import launching

        return launching.why_unsupported(q)
    if not q.is_cuda or q.element_size() != 2:
        return f"needs bfloat16 or float16 on a CUDA device, got {q.dtype} on {q.device}"
    if name == "cudnn":
        return None if q.shape[-1] <= 128 else "needs a head size of at most 128"
    return None if _flash_for(q) else "needs flash-attn 2, 3 or 4 for this GPU (pip install --pre flash-attn-4)"


def kernels_of(name: str, q: Tensor) -> list[Kernel]:
    """What goes by this name and can serve q, best first."""
    if why_unsupported(name, q):
        return []
    if name == "flash":
        return [Kernel(name, library, f"flash-attn {library.generation}") for library in _flash_for(q)]
    libraries: dict[str, Library] = {"cudnn": library_cudnn, "torch": library_torch}
    return [Kernel(name, libraries.get(name))]


def attention_backend(name: str, direction: str, qkv: Triple, spans: bytes, accumulating: bool) -> Backend:
    """The best that has passed its check. `name` is a back end's, or "auto"."""
    q = qkv[0]
    if name != "auto" and (reason := why_unsupported(name, q)):
        raise ValueError(f"the {name!r} back end {reason}" + "; use backend='auto'" * (name != "triton"))
    into = sum_dtype(q.dtype) if accumulating else None
    prefers_pytorch = name == "torch" or (name == "auto" and not on_gpu(q))
    ours = [] if prefers_pytorch else _our_kernels(name, direction, q)

    for bulk, split in _splits(name, direction, q, spans, accumulating, ours):
        rest_into = into or (output_dtype(split, q) if direction == "forward" else sum_dtype(q.dtype))
        rest = next((kernel for kernel in ours if split.rest and kernel.passes(direction, qkv, rest_into)), None)
        if (rest or not split.rest) and bulk.passes(direction, qkv, into):
            assert bulk.library is not None
            served["attention"] |= {bulk.name, *([rest.name] if rest else [])}
            return SlicedBackend(bulk.library, "auto", split, rest.backend if rest else None)

    for kernel in _in_turn(name, direction, q, prefers_pytorch):
        if kernel.passes(direction, qkv, into):
            served["attention"].add(kernel.name)
            return kernel.backend
    if checks.is_capturing(q):  # nothing has been checked yet, and PyTorch's kernel is what stock would capture
        return Kernel("torch", library_torch).backend
    raise RuntimeError("no attention kernel passed its check on this device; run `vlkernels doctor` to see why")


def _in_turn(name: str, direction: str, q: Tensor, pytorch_first: bool) -> Iterator[Kernel]:
    """The kernels that take any mask alone. Triton is not imported unless it is needed."""
    yield from kernels_of("torch", q) * pytorch_first
    yield from _our_kernels(name, direction, q)
    yield from kernels_of("torch", q)


def _our_kernels(name: str, direction: str, q: Tensor) -> list[Kernel]:
    names = ["triton"]
    if direction == "backward" and name != "triton" and not torch.are_deterministic_algorithms_enabled():
        names = sorted([ATOMIC, "triton"], key=lambda ours: -cost_of(ours, direction, q).tflops)
    return [kernel for ours in names for kernel in kernels_of(ours, q)]


def _splits(
    name: str, direction: str, q: Tensor, spans: bytes, accumulating: bool, ours: list[Kernel]
) -> list[tuple[Kernel, Split]]:
    """Each library that would take some of the call, with its share. The one that saves most comes first."""
    repeatable = direction == "backward" and torch.are_deterministic_algorithms_enabled()
    if name in ("triton", "torch") or (name == "auto" and (repeatable or not ours)):
        return []
    found = []
    for library in (kernel for each in (_LIBRARIES if name == "auto" else [name]) for kernel in kernels_of(each, q)):
        cost = cost_of(library.name, direction, q, library.label)
        if name == "auto":
            prices = prices_of(cost, cost_of(ours[0].name, direction, q), direction, q)
        else:
            prices = Prices(pair=1.0, rounded=cost.plan_ms > 0)
        if (split := split_spans(spans, len(q), prices, accumulating)).slices:
            found.append((library, split))

    # Findings without costs hold only an order, at one size. It ranks the libraries, and decides no length.
    stored, case = findings.load(q.device), findings.case_name(q.dtype, q.shape[2], direction)
    order = [] if case in stored.costs else stored.fastest.get(case, [])
    return sorted(found, key=lambda pair: ([*order, pair[0].name].index(pair[0].name), -pair[1].saving))


def _flash_for(q: Tensor) -> list[library_flash.FlashLibrary]:
    return library_flash.installed(torch.cuda.get_device_capability(q.device)[0])
