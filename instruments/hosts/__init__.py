"""Real trainers and engines on a CPU, with stand-ins for their GPU kernels."""
