"""Packing, positions, the chunked tower, log-probs and video input, shared by all hosts."""
