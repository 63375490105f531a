"""Run these from the repository's root: `python -m benchmarks --help`."""
