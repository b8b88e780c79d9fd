"""Decoding chosen frames of a file, and as few others as can be."""

from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice

import av

from vlkernels.data.video.index import Index, Keyframe, decode_all
from vlkernels.data.video.sources import File
from vlkernels.data.video.streams import container_of, has_loose_clock, open_stream, packets_of

_REORDER = 16  # the most packets by which a frame is decoded later than it is shown, in H.264 and HEVC
_NEAR = 16  # a seek empties the decoder's pipeline, so it pays only when it skips more packets than this


class WrongIndex(Exception):
    """The decoder does not give the frames that the index promised."""


class FrameDecoder(ExitStack):
    """Each packet goes in with its frame's number as its time, so frames are known whatever the file's clock does."""

    _place: int  # of the next packet

    def __init__(self, file: File, index: Index) -> None:
        super().__init__()
        self._file, self._index, self._can_seek = file, index, True
        numbers, keyframes = index.numbers, index.keyframes
        # Where decoding can start for a frame. A header gives a keyframe's number only as about its place.
        self._starts = [key.place if numbers is None else int(numbers[key.place]) for key in keyframes]
        if numbers is not None and keyframes:
            self._starts[0] = -1
            usable = [at for at, start in enumerate(self._starts) if start >= 0 or not at]
            self._starts, keyframes = [self._starts[at] for at in usable], [keyframes[at] for at in usable]
        self._keyframes = keyframes
        self._rewind()

    def first_frame(self) -> tuple[int, av.VideoFrame]:
        """Decode the first frame. Its number is not 0 if earlier ones need a picture from before the file's start."""
        if not self._keyframes:
            return 0, next(decode_all(self._stream, self._index))
        self._go_to(self._keyframes[0])
        sent, received, first = [], [], None
        for packet in chain(islice(self._packets, _REORDER + 4), [None]):
            sent += [] if packet is None else [self._stamp(packet)]
            for frame in self._stream.decode(packet):
                if frame.pts is None:
                    raise WrongIndex
                first = frame if first is None else first
                received.append(frame.pts)
        self._stream.codec_context.flush_buffers()
        if first is None:
            raise WrongIndex
        if self._index.counted:
            return max(0, sum(number >= 0 for number in sent) - len(received)), first
        if received != sorted(number for number in sent if number >= max(received[0], 0)):
            raise WrongIndex
        return received[0], first

    def frames(self, numbers: list[int]) -> Generator[tuple[int, av.VideoFrame], None, None]:
        """Decode the frames with these ascending numbers."""
        wanted = deque(numbers)
        if not self._keyframes:
            self._rewind()
            chosen = set(numbers)
            decoded = enumerate(islice(decode_all(self._stream, self._index), numbers[-1] + 1))
            yield from ((number, frame) for number, frame in decoded if number in chosen)
            return
        while wanted:
            at = bisect_right(self._starts, wanted[0]) - 1
            while (first := self._start_at(at)) > wanted[0] and at:  # in an open GOP, it needs the keyframe before
                at -= 1
            run = [wanted.popleft()]
            while wanted and self._starts[bisect_right(self._starts, wanted[0]) - 1] <= run[-1] + _NEAR:
                run.append(wanted.popleft())
            yield from self._count_out(run, first) if self._index.counted else self._pick_out(run, first)
            self._stream.codec_context.flush_buffers()

    def _start_at(self, at: int) -> int:
        """Go to a keyframe, and give the number of the first frame that can be decoded from there."""
        self._go_to(self._keyframes[at])
        ahead = list(islice(self._packets, _REORDER + 2 if self._index.counted else 1))
        if not ahead:
            raise WrongIndex
        self._ahead.extendleft(reversed(ahead))
        number = self._number(ahead[0])
        if not self._index.counted:
            return number
        # The frames that are shown before their keyframe follow it at once, and the decoder drops them.
        lost = self._lost(ahead[:2]) and self._lost(ahead)
        return max(number, 0) + lost

    def _lost(self, packets: list[av.Packet]) -> int:
        keys = [frame.key_frame for packet in [*packets, None] for frame in self._stream.decode(packet)]
        self._stream.codec_context.flush_buffers()
        if self._place and not any(keys):
            raise WrongIndex
        return sum(not packet.is_discard for packet in packets) - len(keys)

    def _pick_out(self, run: list[int], key: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Send packets up to the last wanted one, and skip the frames that are neither wanted nor referred to."""
        unsent, awaited, previous = set(run), set(run), -1
        codec = self._stream.codec_context
        can_skip = codec.name in ("h264", "mpeg2video", "mpeg1video")  # an HEVC sub-layer may refer to such a frame
        while True:
            packet = next(self._packets, None) if unsent else None
            if packet is not None:
                number = self._stamp(packet)
                codec.skip_frame = "NONREF" if can_skip and number not in unsent else "DEFAULT"
                unsent.discard(number)
            for frame in self._stream.decode(packet):
                if frame.pts is None or frame.pts <= previous or (frame.pts == key and not frame.key_frame):
                    raise WrongIndex
                if (previous := frame.pts) in awaited:
                    awaited.remove(previous)
                    yield previous, frame
            if packet is None:
                break
        if awaited:
            raise WrongIndex

    def _count_out(self, run: list[int], first: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Number frames as they come out. That holds if as many come out as went in."""
        wanted, sent, received = set(run), 0, first
        while True:
            packet = next(self._packets, None) if sent <= run[-1] + _REORDER else None
            if packet is not None:
                sent = max(sent, self._stamp(packet) + 1)
            for frame in self._stream.decode(packet):
                if received in wanted:
                    yield received, frame
                received += 1
            if packet is None:
                break
        if sent != received or first > run[0]:
            raise WrongIndex

    def _number(self, packet: av.Packet) -> int:
        numbers, ticks = self._index.numbers, self._index.ticks
        if numbers is not None:
            if self._place >= len(numbers):
                raise WrongIndex
            return int(numbers[self._place])
        number = len(ticks) if packet.pts is None else int(ticks.searchsorted(packet.pts))
        if number == len(ticks) or ticks[number] != packet.pts:
            raise WrongIndex
        return number

    def _stamp(self, packet: av.Packet) -> int:
        packet.pts = number = self._number(packet)
        self._place += 1
        return number

    def _go_to(self, keyframe: Keyframe) -> None:
        if keyframe.place == self._place:
            return
        if self._can_seek and keyframe.position is not None:
            if self._seek(keyframe):
                return
            self._can_seek = False  # reading on is slower than a seek, but far quicker than decoding
            self._rewind()
        elif keyframe.place < self._place:
            self._rewind()
        deque(islice(self._packets, keyframe.place - self._place), maxlen=0)
        self._place = keyframe.place

    def _seek(self, keyframe: Keyframe) -> bool:
        container = container_of(self._stream)
        with suppress(av.FFmpegError):
            if has_loose_clock(container):
                container.seek(keyframe.position or 0, unsupported_byte_offset=True)
            else:
                container.seek(keyframe.tick or 0, stream=self._stream)
            self._read_on()
            packet = next((packet for packet in self._packets if (packet.pos or 0) >= (keyframe.position or 0)), None)
            if packet is not None and (packet.pos, packet.size) == (keyframe.position, keyframe.size):
                self._ahead.append(packet)
                self._place = keyframe.place
                return True
        return False

    def _rewind(self) -> None:
        self.close()
        self._stream = self.enter_context(open_stream(self._file))
        self._place = 0
        self._read_on()

    def _read_on(self) -> None:
        self._ahead: deque[av.Packet] = deque()  # packets that were looked at and put back
        self._demuxed = packets_of(self._stream)

    @property
    def _packets(self) -> Iterator[av.Packet]:
        return iter(lambda: self._ahead.popleft() if self._ahead else next(self._demuxed, None), None)
