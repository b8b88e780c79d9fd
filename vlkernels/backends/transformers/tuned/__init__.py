"""The tuned path: the layers of the families in `models/`, run on a pack with fused kernels and their own weights."""
