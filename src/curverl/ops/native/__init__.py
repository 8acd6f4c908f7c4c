"""Fused kernels for a CPU: C++ that is built on the user's machine, and its Python side."""
