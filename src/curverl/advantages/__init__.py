"""From rewards to advantages. NumPy and SciPy only."""
