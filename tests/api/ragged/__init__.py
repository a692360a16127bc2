"""`ragged_matmul`."""
