"""Context parallelism: the ring, all-to-all, and moving rows between ranks."""
