"""What the tests and the benchmarks both measure with. None of it is in the installed package."""
