"""Quantized weights as a PyTorch tensor, so that a module can hold them like any other."""
