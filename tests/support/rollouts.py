"""Videos without a file."""

from PIL import Image

from tests.support.models import video
from vlkernels.data.video.video import Video, describe


def generated_video(frames, height=64, width=96, seed=0, fps=2.0, max_pixels=None):
    pixels, numbers = video(frames, height, width, seed), list(range(frames))
    times = [number / fps for number in numbers]
    return Video(pixels, times, describe(pixels, numbers, times, frames, fps), max_pixels)


def mixed_chat():
    """Messages with two videos and two images, no two of one size; then those videos, and those images."""
    videos = [generated_video(5, 70, 150, fps=3.0), generated_video(1, seed=1)]
    images = [Image.fromarray(video(1, *size, 2)[0].permute(1, 2, 0).numpy()) for size in ((90, 70), (64, 64))]
    first = [{"type": "video", "video": videos[0]}, {"type": "image", "image": images[0]}]
    second = [{"type": "image", "image": images[1]}, {"type": "text", "text": "And?\n"}]
    messages = [
        {"role": "user", "content": first},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [*second, {"type": "video", "video": videos[1]}]},
    ]
    return messages, videos, images
