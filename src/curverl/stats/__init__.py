"""From counts of right answers to figures with intervals. NumPy and SciPy only."""
