"""A run's default frames and size for each part, and their record in a saved processor."""

from copy import copy
from dataclasses import asdict, dataclass

from vlkernels.data.chat_parts import Part, Processor, has_exact_size, without_none
from vlkernels.models.processors import keeps_frames, processing_of

WHICH_FRAMES = {"fps", "nframes", "num_frames", "sample_fps", "resample_fps"}
_RECORD = "vlkernels"  # an attribute of the video and image processors, which they save and load with their own
_STOCK_SAMPLING = ("do_sample_frames", "fps", "min_frames", "max_frames", "num_frames")
_PARTS = ("video_processor", "image_processor")


@dataclass(frozen=True)
class FrameSettings:
    """`load_video`'s options, for each video whose part does not say otherwise. `max_pixels` bounds images too."""

    frames: int | None = None
    sample_fps: float | None = None
    max_pixels: int | None = None

    @classmethod
    def of(cls, processor: Processor, **given: float | None) -> "FrameSettings":
        """Return the settings that are given, and for the others those that the processor has recorded."""
        return cls(**_record(processor).get("settings", {}) | without_none(given))

    def keeps_size(self, processor: Processor) -> bool:
        """Tell whether `max_pixels` replaces the processor's budget for a whole clip."""
        return self.max_pixels is not None and keeps_frames(processor)

    def applied(self, part: Part, kind: str, processor: Processor) -> Part:
        """Return a "video" or an "image" part with the keys that these settings add to its own."""
        return (self._video_keys(part) if kind == "video" else self._image_keys(part, processor)) | part

    def _video_keys(self, part: Part) -> Part:
        has_rate = self.sample_fps is not None or part.keys() & {*WHICH_FRAMES, "max_frames"}
        keys: Part = {"max_frames" if has_rate else "num_frames": self.frames}
        if self.sample_fps is not None and not part.keys() & WHICH_FRAMES:
            keys |= {"resample_fps": self.sample_fps, "min_frames": 1}
        return without_none(keys if has_exact_size(part) else keys | {"max_pixels": self.max_pixels})

    def _image_keys(self, part: Part, processor: Processor) -> Part:
        if self.max_pixels is None or has_exact_size(part):
            return {}
        if not keeps_frames(processor):
            return {"max_pixels": self.max_pixels}
        size = processor.image_processor.size  # whose limits `keep_size`, which is for the videos, would lift
        most = part.get("max_pixels", max(min(self.max_pixels, size["longest_edge"]), part.get("min_pixels", 0)))
        return {"max_pixels": most, "min_pixels": min(size["shortest_edge"], most)}

    def recorded_in(self, processor: Processor) -> Processor:
        """Return a copy of the processor that saves these settings, which `chat_prompt` then applies.

        A tuned family's own settings are changed to suit, for programs that call the processor themselves.
        """
        if not (given := without_none(asdict(self))):
            return processor
        saved = _copied(as_trained(processor))
        videos = getattr(saved, "video_processor", None)
        replaced = {}
        if keeps_frames(saved):
            replaced = {name: getattr(videos, name, None) for name in _STOCK_SAMPLING}
            processing_of(saved).set_defaults(videos, self.frames, self.sample_fps, self.max_pixels)
        settings = {name: float(value) if name == "sample_fps" else int(value) for name, value in given.items()}
        for name in _PARTS:
            if (part := getattr(saved, name, None)) is not None:
                setattr(part, _RECORD, {"settings": settings, "replaced": replaced})
        return saved


def as_trained(processor: Processor) -> Processor:
    """Return a saved processor with the stock sampling that it had in training, which a part's keys fall back on."""
    if replaced := _record(processor).get("replaced"):
        processor = _copied(processor)
        vars(processor.video_processor).update(replaced)
    return processor


def _record(processor: Processor) -> dict[str, Part]:
    records = (getattr(getattr(processor, name, None), _RECORD, None) for name in _PARTS)
    return next(filter(None, records), {})


def _copied(processor: Processor) -> Processor:
    processor = copy(processor)
    for name in _PARTS:
        if hasattr(processor, name):
            setattr(processor, name, copy(getattr(processor, name)))
    return processor
