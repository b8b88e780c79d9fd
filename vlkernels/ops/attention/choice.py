"""Which kernels serve an attention call. The choice follows from the call and the device, never from earlier calls."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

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
ATOMIC_HEAD_SIZES = range(16, 129)  # a wider dK leaves no registers for dQ
_LIBRARIES = ("flash", "cudnn", "torch")


@dataclass(frozen=True)
class Kernel:
    name: str  # a back end's, or ATOMIC
    library: Library | None = None  # None for ours
    label: str = ""

    @cached_property
    def backend(self) -> Backend:
        """This kernel alone."""
        if self.library is not None:
            return SlicedBackend(self.library, merge_on="torch")
        from vlkernels.ops.attention.kernels.launchers import TritonBackend

        return TritonBackend(atomic=self.name == ATOMIC)

    def passes(self, direction: str, qkv: Triple, into: torch.dtype | None) -> bool:
        into = into if self.library is None else None  # a library never accumulates
        return attention_passes(self.name, self.label, self.backend, direction, qkv, into)


@dataclass(frozen=True)
class _Route:
    backend: Backend
    kernels: list[tuple[Kernel, torch.dtype | None]]  # each one that it runs, and the dtype that it accumulates in


_PYTORCH = Kernel("torch", library_torch)


def why_unsupported(name: str, q: Tensor) -> str | None:
    """Why this back end cannot serve q."""
    if name == "torch":
        return None
    if name in ("triton", ATOMIC):
        if not HAS_TRITON:
            return "needs Triton, which is not installed"
        if q.shape[-1] not in TRITON_HEAD_SIZES or q.dtype == torch.float64:
            return "needs a head size from 16 to 256, and 16 or 32 bits"
        if name == ATOMIC and q.shape[-1] not in ATOMIC_HEAD_SIZES:
            return "needs a head size of at most 128"
        from vlkernels.ops import launching

        return launching.why_unsupported(q)
    if not q.is_cuda or q.element_size() != 2:
        return f"needs bfloat16 or float16 on a CUDA device, got {q.dtype} on {q.device}"
    if name == "cudnn":
        return library_cudnn.why_unsupported(q)
    wanted = f"flash-attn 2, 3 or 4 for this GPU and head size {q.shape[-1]}"
    return None if _flash_for(q) else f"needs {wanted} (pip install --pre flash-attn-4)"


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
    prefers_pytorch = name == "torch" or (name == "auto" and not on_gpu(q))
    if prefers_pytorch and _PYTORCH.passes(direction, qkv, None):  # so that Triton is not imported
        served["attention"].add(_PYTORCH.name)
        return _PYTORCH.backend
    conditions = torch.are_deterministic_algorithms_enabled(), library_cudnn.is_switched_on(), findings.load(q.device)
    for route in _routes(name, direction, q.shape, q.dtype, q.device, spans, accumulating, *conditions):
        if all(kernel.passes(direction, qkv, into) for kernel, into in route.kernels):
            served["attention"].update(kernel.name for kernel, _ in route.kernels)
            return route.backend
    if checks.is_capturing(q):  # nothing has been checked yet, and PyTorch's kernel is what stock would capture
        return _PYTORCH.backend
    raise RuntimeError("no attention kernel passed its check on this device; run `vlkernels doctor` to see why")


@lru_cache(maxsize=1024)
def _routes(
    name: str,
    direction: str,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    spans: bytes,
    accumulating: bool,
    deterministic: bool,
    cudnn_is_on: bool,  # only a key of the cache
    stored: findings.Findings,
) -> list[_Route]:
    """Every way to serve a call, best first. All the layers of a step ask for the same."""
    q, into = torch.empty((0, *shape[1:]), dtype=dtype, device=device), sum_dtype(dtype) if accumulating else None
    if name != "auto" and (reason := why_unsupported(name, q)):
        raise ValueError(f"the {name!r} back end {reason}" + "; use backend='auto'" * (name != "triton"))
    repeatable, routes = deterministic and direction == "backward", []
    ours = _our_kernels(direction, q, may_use_atomics=name != "triton" and not repeatable)
    if name in ("flash", "cudnn") or (name == "auto" and on_gpu(q) and ours and not repeatable):
        for bulk, split in _splits(name, direction, q, shape[0], spans, accumulating, ours, stored):
            assert bulk.library is not None
            if not split.rest:
                routes.append(_Route(SlicedBackend(bulk.library, "auto", split, None), [(bulk, into)]))
                continue
            rest_into = into or (output_dtype(split, q) if direction == "forward" else sum_dtype(dtype))
            routes += [
                _Route(SlicedBackend(bulk.library, "auto", split, rest.backend), [(rest, rest_into), (bulk, into)])
                for rest in ours
            ]
    return routes + [_Route(kernel.backend, [(kernel, into)]) for kernel in (*ours, _PYTORCH)]


def _our_kernels(direction: str, q: Tensor, may_use_atomics: bool) -> list[Kernel]:
    names = ["triton"]
    if direction == "backward" and may_use_atomics:
        names = sorted([ATOMIC, "triton"], key=lambda ours: -cost_of(ours, direction, q).tflops)
    return [kernel for ours in names for kernel in kernels_of(ours, q)]


def _splits(
    name: str,
    direction: str,
    q: Tensor,
    queries: int,
    spans: bytes,
    accumulating: bool,
    ours: list[Kernel],
    stored: findings.Findings,
) -> list[tuple[Kernel, Split]]:
    """Each library that would take some of the call, with its share. The one that saves most comes first."""
    found = []
    for library in (kernel for each in (_LIBRARIES if name == "auto" else [name]) for kernel in kernels_of(each, q)):
        cost = cost_of(library.name, direction, q, library.label)
        if name == "auto":
            prices = prices_of(cost, cost_of(ours[0].name, direction, q), direction, q)
        else:
            prices = Prices(pair=1.0, rounded=cost.plan_ms > 0)
        if library.name == "cudnn" and library_cudnn.fails_on_half_tiles(direction, q.device):
            prices = replace(prices, avoids_half_tiles=True)
        if (split := split_spans(spans, queries, prices, accumulating)).slices:
            found.append((library, split))

    # Findings without costs hold only an order, at one size. It ranks the libraries, and decides no length.
    case = findings.case_name(q.dtype, q.shape[2], direction)
    order = [] if case in stored.costs else stored.fastest.get(case, [])
    return sorted(found, key=lambda pair: ([*order, pair[0].name].index(pair[0].name), -pair[1].saving))


def _flash_for(q: Tensor) -> list[library_flash.FlashLibrary]:
    capability = torch.cuda.get_device_capability(q.device)[0]
    return [library for library in library_flash.installed(capability) if library.takes(q.shape[-1], capability)]
