"""Plans: what a backend has prepared, the cache that keeps it, and the ways to run it."""
