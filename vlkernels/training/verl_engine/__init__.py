"""verl's training engines with shared prompts, for verl and the trainers built on it. `install_engines` adds them."""
