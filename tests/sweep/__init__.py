"""What test_sweep.py is made of: its cases, their inputs and references, and its checks."""
