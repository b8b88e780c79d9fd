"""verl's training engines with shared prompts, for verl and the trainers built on it. `registry.install` adds them."""
