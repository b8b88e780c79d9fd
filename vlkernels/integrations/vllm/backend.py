"""vLLM's FlashAttention back end, with decoding handed to the shared-prompt kernel. The cache and prefill stay its."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vlkernels.frameworks.requirements import VLLM
from vlkernels.integrations.vllm.plugin import BACKEND_NAME
from vlkernels.ops.attention.choice import TRITON_HEAD_SIZES
from vlkernels.ops.decode import decode_attention, kernels_are_sound
from vlkernels.ops.decode.plan import DecodePlan, DecodePlanner

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
    from vllm.v1.kv_cache_interface import AttentionSpec

_CACHE_DTYPES = ("auto", "float16", "bfloat16")
_FLASH = "vllm.v1.attention.backends.flash_attn.FlashAttention"
_Backend, _Builder, _Impl, _GraphSupport = VLLM.require(
    f"{_FLASH}Backend", f"{_FLASH}MetadataBuilder", f"{_FLASH}Impl", "vllm.v1.attention.backend.AttentionCGSupport"
)


class SharedPromptBuilder(_Builder):  # type: ignore[valid-type, misc]
    """Gives FlashAttention's metadata for the requests that prefill, with a `decode_plan` for those before them."""

    _cudagraph_support = _GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1  # requests with one new token come first
    supports_update_block_table = False

    def __init__(
        self, kv_cache_spec: "AttentionSpec", layer_names: list[str], vllm_config: "VllmConfig", device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.supports_draft_decode_metadata_update = False
        sizes = self.num_heads_q, self.num_heads_kv, kv_cache_spec.head_size, self.block_size
        self._decodes = kernels_are_sound(*sizes, kv_cache_spec.dtype, device)  # or FlashAttention decodes too
        self._planner = DecodePlanner.of(self.num_heads_q, self.num_heads_kv, self.block_size, device)
        # A CUDA graph reads the tables from where they lay when it was captured.
        most = max(vllm_config.scheduler_config.max_num_seqs, self.max_cudagraph_size or 0)
        self._tasks = torch.zeros(
            (self._planner.task_count(most), 3 + self._planner.members), dtype=torch.int32, device=device
        )
        self._parts = torch.zeros((most, 2), dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: "CommonAttentionMetadata", fast_build: bool = False
    ) -> "FlashAttentionMetadata":
        batch = common_attn_metadata
        decoding = _decoding_requests(batch) if self._decodes else 0
        prefills = decoding < batch.num_reqs
        rest = _without_first(batch, decoding) if decoding and prefills else batch
        metadata = super().build(common_prefix_len, rest, fast_build or not prefills)
        metadata.prefills = prefills
        metadata.decode_plan = self._plan(batch, decoding) if decoding else None
        return metadata

    def _plan(self, batch: "CommonAttentionMetadata", requests: int) -> DecodePlan:
        plan = self._planner.plan(batch.block_table_tensor[:requests], batch.seq_lens[:requests], "triton")
        return replace(plan, tasks=_kept_in(self._tasks, plan.tasks), parts=_kept_in(self._parts, plan.parts))


class SharedPromptImpl(_Impl):  # type: ignore[valid-type, misc]
    supports_dcp = False

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        unsupported = {
            f"the KV cache dtype {self.kv_cache_dtype}": self.kv_cache_dtype not in _CACHE_DTYPES,
            f"the head size {self.head_size}": self.head_size not in TRITON_HEAD_SIZES,
            "sliding windows": self.sliding_window != (-1, -1),
            "ALiBi or sinks": self.alibi_slopes is not None or self.sinks is not None,
            "capped scores": self.logits_soft_cap,
            "encoder attention": self.attn_type != "decoder",
            "decode context parallelism": self.dcp_world_size > 1,
        }
        for feature, wanted in unsupported.items():
            if wanted:
                raise ValueError(f"{BACKEND_NAME} does not support {feature}; choose another attention back end")

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: "FlashAttentionMetadata",
        output: Tensor,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        plan = getattr(attn_metadata, "decode_plan", None)  # there is no metadata while memory is profiled
        done = 0 if plan is None else min(len(plan.lengths), len(query))
        if plan is not None:
            keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
            decode_attention(query[:done], keys, values, plan, self.scale, "triton", output[:done])
        if plan is None or attn_metadata.prefills:
            new_keys, new_values = (x if x is None else x[done:] for x in (key, value))
            super().forward(
                layer, query[done:], new_keys, new_values, kv_cache, attn_metadata, output[done:], *args, **kwargs
            )
        return output


class SharedPromptBackend(_Backend):  # type: ignore[valid-type, misc]
    supported_kv_cache_dtypes = _CACHE_DTYPES
    get_name = staticmethod(lambda: BACKEND_NAME)
    get_builder_cls = staticmethod(lambda: SharedPromptBuilder)
    get_impl_cls = staticmethod(lambda: SharedPromptImpl)
    # Where the keys are cut depends on the batch, and every key is visible to a decoding request.
    supports_batch_invariance = supports_non_causal = supports_mm_prefix = supports_rswa = staticmethod(lambda: False)
    supports_device_cpu_query_lens_mismatch = staticmethod(lambda: False)  # the CPU's copy tells who is decoding


def _decoding_requests(batch: "CommonAttentionMetadata") -> int:
    """Count the requests at the front that have one new token, with a padded graph's empty ones, which come last."""
    if batch.max_query_len == 1:
        return batch.num_reqs
    return int((batch.query_start_loc_cpu.diff() == 1).cumprod(0).sum())


def _without_first(batch: "CommonAttentionMetadata", count: int) -> "CommonAttentionMetadata":
    """Drop `count` requests of one token each, from the fields that FlashAttention reads."""
    return batch.replace(
        query_start_loc=batch.query_start_loc[count:] - count,
        query_start_loc_cpu=batch.query_start_loc_cpu[count:] - count,
        seq_lens=batch.seq_lens[count:],
        block_table_tensor=batch.block_table_tensor[count:],
        slot_mapping=batch.slot_mapping[count:],
        num_reqs=batch.num_reqs - count,
        num_actual_tokens=batch.num_actual_tokens - count,
    )


def _kept_in(buffer: Tensor, rows: Tensor) -> Tensor:
    buffer[len(rows) :].zero_()
    return buffer[: len(rows)].copy_(rows)
