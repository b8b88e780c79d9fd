"""Prompts that run once, with gradients, for sampling and for any number of waves of completions.

`prompt_pass` runs the prompts and keeps what later tokens need of them, and `wave` runs completions against that.
`budget` divides the activation budget between the two, `snapshot` notices a model that has changed in between, and
`reduction` deals with DDP and FSDP. `generation.shared_prompts` puts them together.
"""
