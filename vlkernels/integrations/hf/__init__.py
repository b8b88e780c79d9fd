"""The adapter for Hugging Face Transformers. Its functions are offered at the top of `vlkernels`."""

__all__: list[str] = []
