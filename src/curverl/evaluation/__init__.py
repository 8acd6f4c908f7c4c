"""Sampling benchmarks, and scoring files of samples."""
