"""A step that is called again and again, replayed as a CUDA graph once it has shown that it can be."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

FEWEST_STEPS = 8  # the first three are eager, and the capture costs as much as one more

_log = logging.getLogger("vlkernels")


class GraphedStep:
    """`step` reads its inputs from tensors that stay where they are. A result holds until the next call.

    `state` are the tensors that it updates, so that running it twice is not the same as running it once.
    The first call compiles and checks the kernels. The second is watched for what a graph cannot hold, and is then
    captured. The third, whose inputs are others, is both replayed and run, and the two must agree in every bit.
    """

    def __init__(
        self, state: Sequence[Tensor], device: torch.device, warn: Callable[[str], None], obstacle: str | None
    ) -> None:
        self._state, self._device, self._warn = state, device, warn
        self._calls, self.is_eager = 0, False
        if obstacle:
            self._stay_eager(obstacle)

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        self._calls += 1
        if self.is_eager or self._calls == 1:
            return step()
        if self._calls == 2:
            return self._watch_and_capture(step)
        if self._calls == 3:
            return self._compare(step)
        self._graph.replay()
        return self._result

    def _watch_and_capture(self, step: Callable[[], Tensor]) -> Tensor:
        """PyTorch cannot undo a capture that a host sync has broken, so none is tried on a step that has one."""
        random_state = torch.cuda.get_rng_state(self._device)
        with _on_capture_stream(self._device):  # cuBLAS gets its workspace for that stream here
            with _sync_warnings() as caught:
                result = step()
            if any("called a synchronizing" in str(warning.message) for warning in caught):
                self._stay_eager("the model waits for the device within a step")
            elif not torch.equal(random_state, torch.cuda.get_rng_state(self._device)):
                self._stay_eager("the model draws random numbers, as dropout does in training mode")
            else:
                self._capture(step)
        return result

    def _capture(self, step: Callable[[], Tensor]) -> None:
        # `torch.cuda.graph` would also free all cached pinned memory, which an offloading trainer must then pin again.
        torch.cuda.empty_cache()  # the graph's pool takes no block from the cache, and nothing is freed in a capture
        self._graph = graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog and data loaders go on meanwhile
        try:
            self._result = step()
        except RuntimeError as error:
            self._give_up(f"its capture raised {error!r}")
        finally:
            try:
                graph.capture_end()
            except RuntimeError as error:
                raise RuntimeError(
                    "a call in the model broke the capture of its decoding step, which leaves CUDA unusable in this "
                    "process; start again, and pass cuda_graph=False"
                ) from error

    def _compare(self, step: Callable[[], Tensor]) -> Tensor:
        """The eager step runs last, so what it writes is what stays."""
        others = [tensor.clone() for tensor in self._state]
        self._graph.replay()
        for tensor, other in zip(self._state, others, strict=True):
            replayed = tensor.clone()
            tensor.copy_(other)
            other.copy_(replayed)
        result = step()
        pairs = zip((result, *self._state), (self._result, *others), strict=True)
        if not all(torch.allclose(eager, replayed, rtol=0, atol=0, equal_nan=True) for eager, replayed in pairs):
            self._give_up("its replay differs from the eager step")
        return result

    def _stay_eager(self, reason: str) -> None:
        self.is_eager = True
        _log.info("decoding runs without a CUDA graph: %s", reason)

    def _give_up(self, reason: str) -> None:
        self.is_eager = True
        self._warn(f"decoding runs without a CUDA graph, with the same results: {reason}")


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    current, stream = torch.cuda.current_stream(device), _capture_stream(device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _sync_warnings() -> Iterator[list[warnings.WarningMessage]]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(mode)
