"""The generic path: a shared prompt on any Transformers model whose attention is plainly causal, with no code for it.

The model's own forward embeds each prompt that has media, and is stopped where it calls its decoder (`media`, `stock`).
The decoder then runs on the pack, with our function in Transformers' `AttentionInterface` (`decoder`, `attention`).
The model's own forward, entered once more, makes the logits of a chunk of hidden states at a time (`stock`).

What cannot be exact is refused: by the model's modules in `patch` (`structure`), by a comparison with the stock
forward on first use (`check`), and by its masks, windows and arguments on every call.
"""

from vlkernels.backends.transformers.generic.refusal import UnsupportedModel

__all__ = ["UnsupportedModel"]
