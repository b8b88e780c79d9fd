"""What every integration needs to know of its framework: the hooks, the releases and the switches."""
