"""Plans, and the calls that repeat them."""
