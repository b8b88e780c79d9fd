"""Wall and CPU times, side by side with the peers."""
