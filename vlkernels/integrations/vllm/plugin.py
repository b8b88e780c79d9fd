"""Everything that the plugin changes in vLLM: two functions of Qwen3-VL's tower, and one more back end's name."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vlkernels.frameworks.requirements import VLLM
from vlkernels.integrations.vllm import tower
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES

BACKEND_NAME = "VLKERNELS_SHARED_PROMPT"
_MODEL, _REGISTRY = "vllm.model_executor.models.qwen3_vl", "vllm.v1.attention.backends.registry"
# Each wrapped function, with its wrapper and the arguments that it is known to take.
_WRAPPERS: dict[str, tuple[Callable[..., Any], str]] = {
    f"{_MODEL}.Qwen3_VisionTransformer.forward": (tower.tower_forward, "self, x, grid_thw, encoder_metadata"),
    f"{_MODEL}.run_dp_sharded_mrope_vision_model": (
        tower.encode_data_parallel,
        "vision_model, pixel_values, grid_thw_list, rope_type",
    ),
}
_BLOCK_ARGUMENTS = "self, x, cu_seqlens, rotary_pos_emb_cos, rotary_pos_emb_sin, max_seqlen, sequence_lengths"
_installed = False


def install(vision_chunk: int | None) -> None:
    """A later call changes only the chunk. A refused one changes nothing."""
    global _installed
    if not _installed:
        VLLM.warn_if_untested()
        VLLM.require_function(f"{_MODEL}.Qwen3_VisionBlock.forward", _BLOCK_ARGUMENTS)
        wrapped = {
            path: _around(VLLM.require_function(path, arguments), wrapper)
            for path, (wrapper, arguments) in _WRAPPERS.items()
        }
        _backend_choice()
        for path, function in wrapped.items():
            owner, name = path.rsplit(".", 1)
            setattr(VLLM.require(owner)[0], name, function)
        _installed = True
    tower.settings.vision_chunk = vision_chunk or DEFAULT_CHUNK_PATCHES


def _backend_choice() -> Any:
    """Our member of vLLM's enum of back ends, added if it is not there."""
    choices, register_backend = VLLM.require(f"{_REGISTRY}.AttentionBackendEnum", f"{_REGISTRY}.register_backend")
    if BACKEND_NAME not in choices.__members__:
        register_backend(BACKEND_NAME, "vlkernels.integrations.vllm.backend.SharedPromptBackend")
        # A spawned process unpickles the engine's config before it loads any plugin.
        choices[BACKEND_NAME].__reduce_ex__ = lambda protocol: (_backend_choice, ())
    return choices[BACKEND_NAME]


def _around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped
