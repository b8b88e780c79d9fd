"""Everything that the plugin changes in vLLM: two functions of Qwen3-VL's tower, and one more back end's name.

The back end goes through vLLM's registry. The tower has no hook: its registry takes only whole models.
"""

from enum import Enum

from vlkernels.frameworks.requirements import VLLM
from vlkernels.frameworks.wrapping import around
from vlkernels.integrations.vllm import tower
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES

BACKEND_NAME = "VLKERNELS_SHARED_PROMPT"
_MODEL, _REGISTRY = "vllm.model_executor.models.qwen3_vl", "vllm.v1.attention.backends.registry"
_HOOKS = (
    f"{_MODEL}.Qwen3_VisionBlock.forward"
    "(self, x, cu_seqlens, rotary_pos_emb_cos, rotary_pos_emb_sin, max_seqlen, sequence_lengths)",
    f"{_MODEL}.Qwen3_VisionTransformer.forward(self, x, grid_thw, encoder_metadata)",
    f"{_MODEL}.run_dp_sharded_mrope_vision_model(vision_model, pixel_values, grid_thw_list, rope_type)",
)
_installed = False


def install(vision_chunk: int | None) -> None:
    """Install the plugin. A later call changes only the chunk, and a refused one nothing."""
    global _installed
    if not _installed:
        VLLM.warn_if_untested()
        *_, module = VLLM.require(*_HOOKS, _MODEL)
        _backend_choice()
        around(module.Qwen3_VisionTransformer, "forward")(tower.tower_forward)
        around(module, "run_dp_sharded_mrope_vision_model")(tower.encode_data_parallel)
        _installed = True
    tower.settings.vision_chunk = vision_chunk or DEFAULT_CHUNK_PATCHES


def _backend_choice() -> Enum:
    """Return our member of vLLM's enum of back ends, and add it if it is not there."""
    choices, register_backend = VLLM.require(f"{_REGISTRY}.AttentionBackendEnum", f"{_REGISTRY}.register_backend")
    if BACKEND_NAME not in choices.__members__:
        register_backend(BACKEND_NAME, "vlkernels.integrations.vllm.backend.SharedPromptBackend")
        # A spawned process unpickles the engine's config before it loads any plugin.
        choices[BACKEND_NAME].__reduce_ex__ = lambda protocol: (_backend_choice, ())
    return choices[BACKEND_NAME]
