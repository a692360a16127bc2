"""How arguments and checkpoints are read, and which are refused."""
