"""NeMo-RL's options that packs do not support."""

from collections.abc import Iterator, Mapping
from typing import Any


def check_options(policy: Mapping[str, Any]) -> None:
    """Check the config's `policy`. The workers check Megatron's own settings, since they know the model's defaults."""
    if options := list(_unsupported(policy)):
        raise ValueError(f"vlkernels does not support {'; '.join(options)}. Change that, or run without vlkernels")


def _unsupported(policy: Mapping[str, Any]) -> Iterator[str]:
    megatron, generation = policy.get("megatron_cfg") or {}, policy.get("generation") or {}
    if not megatron.get("enabled"):
        yield "policy.megatron_cfg.enabled=false, since it extends the Megatron worker"
    for name in ("draft", "router_replay"):
        if (policy.get(name) or {}).get("enabled"):
            yield f"policy.{name}.enabled=true"
    if generation.get("backend") == "megatron":
        yield "policy.generation.backend=megatron, since its attention reads no KV cache"
    if (cache := str((generation.get("vllm_cfg") or {}).get("kv_cache_dtype"))).startswith("fp8"):
        yield f"policy.generation.vllm_cfg.kv_cache_dtype={cache}, whose scales are measured on the stock forward"
    for name, neutral in (("top_k", (None, 0, -1)), ("top_p", (None, 1))):
        if generation.get(name) not in neutral:
            yield f"policy.generation.{name}={generation[name]}, since a pack normalises over the whole vocabulary"
