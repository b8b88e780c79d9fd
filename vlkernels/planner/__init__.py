"""The memory and time model behind `vlkernels plan`. Arithmetic only: nothing here imports torch."""
