"""`load_video`, and the reading of any source that it is built on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from vlkernels.data.video.frame_choice import EmptyWindowError, Sampling, fitted_size, positive, seconds
from vlkernels.data.video.sources import File, MediaError, file_of, is_file
from vlkernels.data.video.video import TOKEN_SIDE, Choose, Outline, Resize, Video
from vlkernels.layout.limits import MAX_FRAMES, whole_number

IMAGES_FPS = 2.0


def load_video(
    source: object,
    frames: int = 180,
    max_pixels: int | None = None,
    sample_fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    *,
    fps: float | None = None,
    token_side: int = TOKEN_SIDE,
) -> Video:
    """Sample frames evenly from the first to the last. Only the sampled frames are ever held, at their final size.

    Nothing is downloaded. No thread outlives a call, so a `DataLoader` may fork after one, and several threads may
    load at once.

    **Files**

    - The stream is FFmpeg's best one, and never an attached cover picture. Frames are turned upright by its rotation
      tag.
    - An MP4 at a steady rate is indexed from its header, and other files in one pass over their packets. Only the
      stretch from a keyframe to each wanted frame is decoded, without the H.264 frames that nothing refers to. A file
      whose keyframes cannot start a decode, as with intra refresh, is decoded in full, twice.
    - Times are the file's own, also where two frames share one. Where the clock goes back, as between joined
      recordings, the next part follows on from the last. In MPEG-TS and MPEG-PS a jump ahead of over 10 s is closed
      too, as FFmpeg closes it. Frames before the first keyframe are left out.
    - A missing, damaged or cut-off file raises an error that names it. A header that overstates the length is no
      damage if all the file's bytes are there. Formats that state no length, such as MPEG-TS and raw H.264, cannot be
      told from a shorter clip when they are cut between frames. Damage is seen only in the parts that are decoded.
    - Pixel aspect is left as it is, so anamorphic video stays squeezed. HDR is not tone-mapped, so it looks flat.
      Interlaced frames keep both fields. A colour matrix that FFmpeg's scaler lacks, such as YCgCo or ICtCp, is read
      as BT.601 or BT.2020, which shifts the hues.

    **Folders and lists**

    - A folder is read in numeric order: `frame2` before `frame10`, and `0.25` before `0.5`. In `1.9`, `1.10`, `1.11`
      the dot is taken to part two counters. A list keeps its order.
    - Every type that Pillow reads is a frame. Another image, such as HEIC without its plugin, is named in an error
      when it is sampled. Hidden files and other files are passed over, and a file of several pages gives its first.
    - Transparent pixels become white. 16-bit images, and float images from 0 to 1, are scaled to 8 bits.

    Args:
        source: a video file as a path, a `file://` or base64 `data:` URL, bytes or a binary file object; a folder of
            images; a list of images (files, Pillow images or arrays); or a uint8 array, channels second or last. A
            path may lead into an archive, as in `clips.zip/a.mp4`.
        frames: how many to take, evenly by number; at most 100,000. A shorter clip gives all its frames, once each.
        max_pixels: the most pixels in one frame. Larger frames shrink to multiples of `token_side`, and smaller ones
            stay. For a processor of no tuned family, leave it out or give it to `chat_prompt`.
        sample_fps: take the seconds times this, rounded down, and at most `frames`. They are spread evenly in time, as
            the processor spreads them.
        start: the earliest time to sample, in seconds from the first frame. The timestamps stay the whole clip's.
        end: the latest, likewise.
        fps: the rate of frames that have no times of their own, 2 by default. A file has its own, and refuses it.
        token_side: the pixels along a vision token: 32 for Qwen3-VL and Qwen3.5, and 28 for Qwen2.5-VL. With another
            model's, `video_prompt` has to scale the frames a second time.
    """
    sampling = Sampling(
        whole_number(frames, "frames", least=1, most=MAX_FRAMES),
        None if sample_fps is None else positive(sample_fps, "sample_fps"),
        seconds(start, "start"),
        seconds(end, "end"),
    )
    token_side = whole_number(token_side, "token_side", least=1)
    if max_pixels is not None:
        max_pixels = whole_number(max_pixels, "max_pixels", least=token_side**2)
    rate = IMAGES_FPS if fps is None else positive(fps, "fps")
    found = find_clip(source)
    if fps is not None and isinstance(found, File):
        raise ValueError(
            f"fps is the rate of frames that have no times, but {found.name} has its own; "
            f"leave it out or, to take {rate:g} frames a second, pass sample_fps={rate:g}"
        )
    sizes = []

    def choose(clip: Outline) -> tuple[list[int], tuple[int, int]]:
        sizes.append(clip.size)
        return sampling.numbers(clip), fitted_size(*clip.size, max_pixels, token_side)

    video = read_clip(found, choose, fps=rate)
    return replace(video, max_pixels=max_pixels, is_shrunk=any(size != video.frames.shape[2:] for size in sizes))


def read_clip(source: object, choose: Choose, *, fps: float = IMAGES_FPS, resize: Resize | None = None) -> Video:
    """Read the frames that the caller picks, with little memory beyond them. Threads may call it at once.

    Args:
        source: anything that `load_video` reads.
        choose: from the clip's `.frames`, `.fps`, `.size` and `.times`, gives the frame numbers, in any order and with
            repeats, and the (height, width) to make them. It is called again if decoding corrects those facts.
        fps: the rate of frames that have no times of their own.
        resize: takes one whole frame, uint8 [1, 3, h, w], and that size, in place of the decoder's bicubic scaling.
    """
    if isinstance(found := find_clip(source), File):
        from vlkernels.data.video.container import read_container

        try:
            return read_container(found, choose, resize)
        except EmptyWindowError as error:
            raise MediaError(f"{found.name}: {error}") from error
    from vlkernels.data.video.images import read_images

    return read_images(found, choose, resize, fps)


def probe_video(source: object, fps: float) -> Outline:
    """Describe a clip from its index and first frame. `fps` is the rate of frames that have no times of their own."""
    if isinstance(found := find_clip(source), File):
        from vlkernels.data.video.container import probe_container

        return probe_container(found)
    from vlkernels.data.video.images import probe_images

    return probe_images(found, fps)


def find_clip(source: object) -> File | Sequence[object]:
    """Return a video file, or the images of a clip that has no times. Either is a source again."""
    if isinstance(source, File):
        return source
    if is_file(source):
        file = file_of(source, "video file or folder of frames" if isinstance(source, str | Path) else "video")
        if not (isinstance(file.content, Path) and file.content.is_dir()):
            return file
        from vlkernels.data.video.folder import frame_files

        return frame_files(file.content)
    if hasattr(source, "shape"):
        if len(source.shape) != 4:
            raise ValueError(
                f"an array of frames must be [frames, height, width, 3] or [frames, 3, height, width], "
                f"got {tuple(source.shape)}"
            )
    elif isinstance(source, Sequence | Iterator):
        source = list(source)
    else:
        raise TypeError(
            "a video must be a path, a file:// URL, bytes, a file object, a folder, or a list or array of frames, "
            f"got {type(source).__name__}"
        )
    if not len(images := cast(Sequence[object], source)):
        raise MediaError("the video has no frames; pass at least one")
    return images
