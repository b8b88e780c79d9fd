"""Everything that the plugin changes in vLLM: two functions of each tower, and one more back end's name.

The back end goes through vLLM's registry. A tower has no hook: its registry takes only whole models.
"""

from enum import Enum

from vlkernels.frameworks.requirements import VLLM
from vlkernels.frameworks.wrapping import around
from vlkernels.integrations.vllm import tower
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES

BACKEND_NAME = "VLKERNELS_SHARED_PROMPT"
_MODELS, _REGISTRY = "vllm.model_executor.models", "vllm.v1.attention.backends.registry"
_TOWERS = {f"{_MODELS}.qwen3_vl": "Qwen3_VisionTransformer", f"{_MODELS}.qwen2_5_vl": "Qwen2_5_VisionTransformer"}
_DATA_PARALLEL = "run_dp_sharded_mrope_vision_model"  # each model's module has imported it by name
_HOOKS = (
    f"{_MODELS}.qwen3_vl.Qwen3_VisionBlock.forward"
    "(self, x, cu_seqlens, rotary_pos_emb_cos, rotary_pos_emb_sin, max_seqlen, sequence_lengths)",
    *(f"{module}.{name}.forward(self, x, grid_thw, encoder_metadata)" for module, name in _TOWERS.items()),
    *(f"{module}.{_DATA_PARALLEL}(vision_model, pixel_values, grid_thw_list, rope_type)" for module in _TOWERS),
)
_installed = False


def install(vision_chunk: int | None) -> None:
    """Install the plugin. A later call changes only the chunk, and a refused one nothing."""
    global _installed
    if not _installed:
        VLLM.warn_if_untested()
        VLLM.require(*_HOOKS)
        _backend_choice()
        for module, name in zip(VLLM.require(*_TOWERS), _TOWERS.values(), strict=True):
            around(getattr(module, name), "forward")(tower.tower_forward)
            around(module, _DATA_PARALLEL)(tower.encode_data_parallel)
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
