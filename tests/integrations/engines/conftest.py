"""Run these with an engine's own Python: see `.ci/engines`."""

from instruments.hosts import engine_environment  # noqa: F401
