"""Every causal and image-text architecture of the installed Transformers, built small: exact, or refused."""
