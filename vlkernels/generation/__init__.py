"""Sampling, its caches, and the check of an engine's rollouts."""
