"""Machine code, compiled without a GPU."""
