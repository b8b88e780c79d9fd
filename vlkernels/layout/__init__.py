"""Masks, tile schedules and partitions: integers only, computed on the host."""
