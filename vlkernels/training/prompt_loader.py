"""A generation's prompts with media, made ahead on worker threads, each by one rank of its context-parallel group."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import xxhash

from vlkernels.data.video.sources import MediaError
from vlkernels.data.video_cache import HeldVideos, VideoCache, version_of
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import failing_together
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.training.pixel_exchange import PixelExchange

T = TypeVar("T")
Prompt = dict[str, Any]  # a processor's output for one conversation: `input_ids` [1, tokens], and any pixels
Messages = list[dict[str, Any]]

_THREADS = 4  # each file's decoder has threads of its own
_running: WeakSet[Future[Any]] = WeakSet()
# A child that is forked while a decoder lives, as a DataLoader's worker may be, hangs when it frees that decoder.
os.register_at_fork(before=lambda: wait([job for job in list(_running) if not job.cancelled()]))


@dataclass(frozen=True)
class PromptRequest:
    """A conversation, and what its loader has to know of it."""

    key: str  # equal for equal requests, on all ranks
    chat: Messages | str
    videos: Sequence[object] = ()  # the sources of its parts
    images: Sequence[object] = ()
    environment: str | None = None  # whose tools the prompt lists

    @property
    def has_media(self) -> bool:
        return bool(self.videos or self.images)

    def versions(self) -> list[Hashable]:
        return [version_of(source) for source in (*self.videos, *self.images)]


@dataclass(frozen=True)
class _Loaded:
    versions: list[Hashable]  # of the media, before they were read
    result: Prompt | Exception


class PromptLoader:
    """Loads one generation. All ranks make each call, with the requests of their own rows.

    A video always goes to the same rank of a group, with every prompt that shows it. So it is decoded once, and each
    rank's cache holds other videos.

    Args:
        make: turns a request into its prompt. It is called on worker threads.
        cache: this rank's, which outlives the generation.
        cp, world: the context-parallel group, and all the ranks of the run. None stands for this rank alone.
    """

    def __init__(
        self,
        make: Callable[[PromptRequest, HeldVideos], Prompt],
        cache: VideoCache,
        cp: Communicator | None,
        world: Communicator | None,
    ) -> None:
        self._make, self._cp, self._world = make, cp, world
        self.videos, self.exchange = HeldVideos(cache), PixelExchange(cp)
        self._jobs: dict[str, Future[dict[str, _Loaded]]] = {}  # by key
        self._other_jobs: dict[Hashable, Future[Any]] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "vlkernels-video")  # which end when the loader is dropped

    def start(self, requests: Sequence[PromptRequest]) -> None:
        """Begin to load what `get` is expected to be asked for. A wrong guess costs only time."""
        self._submit(self._share_of(requests))

    def get(self, requests: Sequence[PromptRequest]) -> dict[str, Prompt | MediaError]:
        """Wait for the group's prompts that have media, and return them by key. Any other error is raised on all."""
        clusters = self._share_of(requests)
        with failing_together(self._world):
            self._submit(clusters)
            own = [request for cluster in clusters for request in cluster]
            for request in own:
                if self._loaded(request).versions != request.versions():  # a file has changed since it was read
                    del self._jobs[request.key]
            self._submit(clusters)
            results = {request.key: self._result(request) for request in own}
        return {key: result for theirs in self.exchange.all_gather(results) for key, result in theirs.items()}

    def on_thread(self, key: Hashable, work: Callable[[], T]) -> Future[T]:
        """Begin other work on files for this rank alone, unless it has been begun under this key."""
        if key not in self._other_jobs:
            self._other_jobs[key] = self._run(work)
        return self._other_jobs[key]

    def cancel(self) -> None:
        """Drop the work that has not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _share_of(self, requests: Sequence[PromptRequest]) -> list[list[PromptRequest]]:
        """Pool the group's requests, and return the clusters of them that this rank loads."""
        own = {request.key: request for request in requests if request.has_media}
        pooled = {key: request for theirs in all_gather_objects(own, self._cp) for key, request in theirs.items()}
        rank, size = (self._cp.rank, self._cp.size) if self._cp else (0, 1)
        return [cluster for number, cluster in _clusters(pooled).items() if number % size == rank]

    def _submit(self, clusters: list[list[PromptRequest]]) -> None:
        for cluster in clusters:
            if new := [request for request in cluster if request.key not in self._jobs]:
                job = self._run(partial(self._load, new))
                self._jobs.update({request.key: job for request in new})

    def _run(self, work: Callable[[], T]) -> Future[T]:
        _running.add(job := self._threads.submit(work))
        return job

    def _load(self, cluster: list[PromptRequest]) -> dict[str, _Loaded]:
        loaded = {}
        for request in cluster:
            versions = request.versions()
            try:
                loaded[request.key] = _Loaded(versions, self._make(request, self.videos))
            except Exception as error:  # it counts only if this request is asked for
                loaded[request.key] = _Loaded(versions, error)
        return loaded

    def _loaded(self, request: PromptRequest) -> _Loaded:
        return self._jobs[request.key].result()[request.key]

    def _result(self, request: PromptRequest) -> Prompt | MediaError:
        result = self._loaded(request).result
        if isinstance(result, Exception) and not isinstance(result, MediaError):
            raise result
        return result


def _clusters(requests: Mapping[str, PromptRequest]) -> dict[int, list[PromptRequest]]:
    """Join the requests that have a video in common. Each cluster goes by the least number of its videos."""
    clusters: list[tuple[set[int], list[PromptRequest]]] = []
    for request in requests.values():
        numbers = {_number_of(source, request.key) for source in request.videos} or {_number_of(None, request.key)}
        touching = [cluster for cluster in clusters if cluster[0] & numbers]
        clusters = [cluster for cluster in clusters if not cluster[0] & numbers]
        members = [member for _, earlier in touching for member in earlier]
        clusters.append((numbers.union(*(theirs for theirs, _ in touching)), [*members, request]))
    return {min(numbers): members for numbers, members in clusters}


def _number_of(source: object, key: str) -> int:
    """Return a number that is the same on every rank and in every epoch. A source without a name goes by `key`."""
    if isinstance(source, list | tuple) and source:
        return _number_of(source[0], key)
    if isinstance(source, str | os.PathLike):
        return xxhash.xxh3_64_intdigest(os.fsencode(source))
    return xxhash.xxh3_64_intdigest(source if isinstance(source, bytes) else key.encode())
