"""CUDA itself. Importing these modules needs no CUDA package: each is loaded on first use."""
