"""Quantized weights and rows."""
