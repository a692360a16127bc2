"""`moe` and `gather_matmul`."""
