"""Tiny models and plain computations, which the benchmarks and the study use too."""
