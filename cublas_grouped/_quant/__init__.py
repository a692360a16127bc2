"""Quantized weights: one descriptor for each format, and the forms that they are stored in."""
