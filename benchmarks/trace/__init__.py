"""Memory, FLOPs and traffic at the real sizes, on meta tensors."""
