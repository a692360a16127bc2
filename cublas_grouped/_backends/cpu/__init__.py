"""NumPy, for arrays on the host."""
