"""Benchmarks. End to end means from a producer's text to its array, through Redis."""
