"""Opening a file's video stream with PyAV."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from packaging.version import Version

from vlkernels.data.video.sources import File, MediaError

_THREADED_ABOVE = 640 * 480  # pixels; with fewer, handing frames between threads adds a fifth to the CPU time
# A camera's tags need not be UTF-8. PyAV 19 takes any, and no longer has the argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if Version(av.__version__).major < 19 else {}


def damaged(file: File, sign: object) -> MediaError:
    return MediaError(f"{file.name} is cut off, damaged or not a video ({sign}); copy or encode it again")


@contextmanager
def open_container(file: File, **options: str) -> Iterator[InputContainer]:
    with ExitStack() as stack:
        # An absolute path cannot be taken for a URL. A playlist on disk may name local files, and one in memory none.
        on_disk = isinstance(file.content, Path)
        target = str(file.content.absolute()) if isinstance(file.content, Path) else stack.enter_context(file.reading())
        options["protocol_whitelist"] = "file" if on_disk else "none"
        yield stack.enter_context(av.open(target, "r", container_options=options, **_ANY_TAGS))


@contextmanager
def open_stream(file: File) -> Iterator[av.VideoStream]:
    """Open FFmpeg's best video stream, with the demuxer told to pass over the others."""
    with open_container(file) as container:
        stream = _best_stream(container)
        if stream is None:
            raise MediaError(f"{file.name} has no video stream that can be decoded; pass a video file")
        for other in container.streams:
            other.discard = Discard.default if other is stream else Discard.all
        decoder = stream.codec_context
        small = decoder.height * decoder.width <= _THREADED_ABOVE
        decoder.thread_type, decoder.thread_count = "AUTO", 1 if small else 0  # 0: as FFmpeg sees fit
        yield stream


def _best_stream(container: InputContainer) -> av.VideoStream | None:
    """Where nothing tells the streams apart, libavformat names the first, and the ffmpeg command the largest."""
    best = container.streams.best("video")
    streams = [s for s in container.streams.video if s.codec_context and not s.disposition & Disposition.attached_pic]

    def rank(stream: av.VideoStream) -> tuple[bool, bool, bool, int]:
        is_default = bool(stream.disposition & Disposition.default)
        area = stream.codec_context.width * stream.codec_context.height
        return stream.frames != 1, stream is best and stream is not streams[0], is_default, area

    return max(streams, key=rank, default=None)


def container_of(stream: av.VideoStream) -> InputContainer:
    return cast(InputContainer, stream.container)


def packets_of(stream: av.VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container_of(stream).demux(stream) if packet.size)


def has_loose_clock(container: av.container.Container) -> bool:
    """Tell whether the format is a bare sequence of packets, such as MPEG-TS, with no header or steady clock."""
    return bool(container.format.flags & cast(int, av.format.Flags.ts_discont.value)) or has_no_timestamps(container)


def has_no_timestamps(container: av.container.Container) -> bool:
    return bool(container.format.flags & cast(int, av.format.Flags.no_timestamps.value))
