"""The adapter for NeMo-RL's Megatron policy. Importing this imports neither NeMo-RL nor torch; using a name does."""

import lazy_loader  # type: ignore[import-untyped]

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"policy": ["Policy"], "grpo": ["setup"]})
