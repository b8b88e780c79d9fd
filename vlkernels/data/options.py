"""A user's choices about how a dataset is read. Commands make their flags of these fields, so this imports no torch."""

import os
from dataclasses import dataclass, field
from typing import Any

from vlkernels.data.video.frame_choice import positive
from vlkernels.data.video.video import TOKEN_SIDE
from vlkernels.layout.limits import MAX_FRAMES, whole_number


def _option(meaning: str) -> Any:
    return field(default=None, metadata={"help": meaning})


@dataclass(frozen=True)
class RowOptions:
    """Which columns hold what, where their files are, and which frames to take if a row does not say."""

    prompt_column: str | None = _option("The column of the question or the messages.")
    solution_column: str | None = _option("The column of the right answer.")
    media_columns: list[str] | None = _option("The columns whose videos and images the model sees; '' for none.")  # noqa: RUF009
    media_root: str | None = _option("The folder or archive where relative paths start, in place of the data file's.")
    system_prompt: str | None = _option("The system turn of each row that has none.")
    frames: int | None = _option("The most frames of a video.")
    sample_fps: float | None = _option("Frames to take for each second of a video.")
    max_pixels: int | None = _option("The most pixels of a frame or an image.")

    def __post_init__(self) -> None:
        if self.frames is not None:
            whole_number(self.frames, "frames", least=1, most=MAX_FRAMES)
        if self.sample_fps is not None:
            positive(self.sample_fps, "sample_fps")
        if self.max_pixels is not None:
            whole_number(self.max_pixels, "max_pixels", least=TOKEN_SIDE**2)
        if self.media_root is not None and not os.path.exists(os.path.expanduser(self.media_root)):
            raise ValueError(f"media_root must be a folder or an archive, but there is nothing at {self.media_root}")
