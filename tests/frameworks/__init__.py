"""Gradients, compilers and other transformations in PyTorch and JAX."""
