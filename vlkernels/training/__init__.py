"""What trainers share: scheduling groups, splitting them into packs, losses on packs, and gradient caching."""
