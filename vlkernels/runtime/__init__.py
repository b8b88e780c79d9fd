"""The packed forward, which every driver runs: encode, embed, attend, score, and what to keep for backward."""
