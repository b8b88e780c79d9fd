"""Which processors' pixels can stay uint8."""

from typing import Any

from vlkernels.ops.pack_frames import MERGE, PAIR, PATCH


def check_processor(processor: Any, kind: str = "video") -> None:
    videos = getattr(processor, "video_processor", None)
    if not hasattr(processor, "video_token") or not type(videos).__name__.startswith("Qwen3VL"):
        raise TypeError(f"processor must be a Qwen3VLProcessor, got {type(processor).__name__}")
    settings = getattr(processor, f"{kind}_processor")
    published = {"patch_size": PATCH, "merge_size": MERGE, "temporal_patch_size": PAIR}
    for name, value in (published | {"do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}).items():
        if getattr(settings, name) != value:
            raise ValueError(
                f"uint8 pixels need the published {name} of {value}, but the {kind} processor has "
                f"{getattr(settings, name)}; call the processor itself"
            )
