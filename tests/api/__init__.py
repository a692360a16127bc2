"""What the public calls compute, on every backend."""
