"""The package as a whole: its installs, manual, examples, benchmarks and promises."""
