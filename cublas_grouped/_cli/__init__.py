"""The commands of `python -m cublas_grouped`."""
