"""The packed forward, which every backend runs: the tower, the embedding, attention, log-probs, and checkpoints."""
