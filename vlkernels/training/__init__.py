"""What trainers share: scheduling groups, cutting packs, losses on packs, and statistics."""
