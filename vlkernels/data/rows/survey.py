"""Opening every file of a dataset as training would, to find the bad ones and to measure the others."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import xxhash

from vlkernels.data import chats
from vlkernels.data.chat_parts import Part
from vlkernels.data.rows.names import Row, place_of
from vlkernels.data.rows.paths import files_of, path_of
from vlkernels.data.rows.reader import RowReader
from vlkernels.data.video.video import Video

_QUEUED = 4  # files for each worker, so that one long video does not leave the others idle


@dataclass
class Survey:
    """What a dataset holds. Each counter says how many videos or images have each value."""

    rows: int = 0
    frames: Counter[int] = field(default_factory=Counter)
    video_tokens: Counter[int] = field(default_factory=Counter)
    image_tokens: Counter[int] = field(default_factory=Counter)
    questions: Counter[int] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)
    bad_files: list[str] = field(default_factory=list)


def survey(rows: Iterable[Row], reader: RowReader, workers: int) -> Survey:
    """Read each row, and each of its files once for each set of keys. Only a digest of each is kept."""
    found, seen = Survey(), set[int]()
    askings: Counter[int] = Counter()  # rows, by the digest of a video's data
    pending: deque[tuple[str, str, Future[tuple[int, int]]]] = deque()

    def collect(place: str, kind: str, measuring: Future[tuple[int, int]]) -> None:
        try:
            frames, tokens = measuring.result()
        except (ValueError, TypeError) as error:
            found.bad_files.append(f"{place}: {error}")
            return
        (found.video_tokens if kind == "video" else found.image_tokens)[tokens] += 1
        if kind == "video":
            found.frames[frames] += 1

    with ThreadPoolExecutor(workers) as pool:
        for index, row in enumerate(rows):
            found.rows += 1
            try:
                media = reader.checked(row).media
            except ValueError as error:
                found.bad_rows.append(f"{place_of(row, index)}: {error}")
                continue
            digests = [_digests(part, index) for part in media]
            askings.update({data for part, (data, _) in zip(media, digests, strict=True) if part["type"] == "video"})
            for part, (_, with_keys) in zip(media, digests, strict=True):
                if with_keys not in seen:
                    seen.add(with_keys)
                    pending.append((place_of(row, index), part["type"], pool.submit(_measure, reader, part)))
            while len(pending) > _QUEUED * workers:
                collect(*pending.popleft())
        while pending:
            collect(*pending.popleft())
    found.questions = Counter(askings.values())
    return found


def _digests(part: Part, row: int) -> tuple[int, int]:
    """Return a digest of a part's data, and one of its data and keys. An open image counts as its row's own."""
    digest = xxhash.xxh3_128()
    for file in files_of(part):
        if isinstance(file, bytes):
            digest.update(file)
        else:
            digest.update(ascii(file if isinstance(file, str) else path_of(file) or (row, id(file))).encode())
    data = digest.intdigest()
    digest.update(ascii(sorted(item for item in part.items() if item[0] != part["type"])).encode())
    return data, digest.intdigest()


class _FrameCounter:
    """Stands where a cache of videos would, to learn how many frames were read."""

    frames = 0

    def get_or_read(self, source: object, settings_key: str, read: Callable[[], Video]) -> Video:
        video = read()
        self.frames = len(video.frames)
        return video


def _measure(reader: RowReader, part: Part) -> tuple[int, int]:
    """Return the frames and the vision tokens of one video or image."""
    processor, counter = reader.processor, _FrameCounter()
    prompt = chats.chat_prompt(processor, [{"role": "user", "content": [part]}], True, reader.keep_size, known=counter)
    placeholders = {getattr(processor, f"{kind}_token_id", None) for kind in ("video", "image")} - {None}
    return counter.frames, sum(int((prompt["input_ids"] == token).sum()) for token in placeholders)
