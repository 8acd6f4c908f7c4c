"""Attention, products, norms and the output head: tensors in, tensors out."""
