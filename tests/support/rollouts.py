"""Videos without a file."""

from tests.support.models import video
from vlkernels.video.video import Video, describe


def generated_video(frames, height=64, width=96, seed=0, fps=2.0, max_pixels=None):
    pixels, numbers = video(frames, height, width, seed), list(range(frames))
    times = [number / fps for number in numbers]
    return Video(pixels, times, describe(pixels, numbers, times, frames, fps), max_pixels)
