"""From a caller's input to samples, from samples to a pack, and from a pack to one rank's shard.

There is one way in. `reading.SampleReader` makes `Sample`s for every entry point, and `sample.pack_samples` packs them.
All of it is planned in numpy, before any kernel starts.

A pack has one row for each of its tokens, in its table and in its hidden states. So `rows` here, in `runtime/` and in
`backends/` are indexes of a pack's tokens.
"""
