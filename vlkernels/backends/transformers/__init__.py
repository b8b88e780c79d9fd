"""The backend for Hugging Face Transformers.

A model takes one of two paths. `tuned/` replaces the layers of the families in `models/` with fused kernels, and
`generic/` runs any other model's own layers around our attention. `protocol.py` says what both provide, `parts.py`
chooses between them, and no other file here tells them apart.
"""
