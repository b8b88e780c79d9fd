"""Benchmarks, traces and compile reports. Not installed with the package."""
