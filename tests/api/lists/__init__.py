"""`grouped_gemm`, `plan` and `Blocks`."""
