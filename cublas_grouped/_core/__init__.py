"""What to compute, as plain values: no framework, and no CUDA."""
