"""From samples to a pack, and from a pack to one rank's shard. Planned in numpy, before any kernel starts."""
