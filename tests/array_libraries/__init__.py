"""The arrays, streams and memory pools of each library."""
