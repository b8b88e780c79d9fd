"""Our flash attention in Triton. Only a call that needs it imports it."""
