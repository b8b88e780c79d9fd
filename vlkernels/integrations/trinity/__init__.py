"""Trinity-RFT, whose trainer runs verl's engines. `vlkernels plugin-path trinity` gives its `--plugin-dir`."""
