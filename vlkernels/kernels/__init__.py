"""Triton kernels and their launchers. Imported on first use, so the rest runs without Triton."""
