"""Which backend takes a call, and what it launches."""
