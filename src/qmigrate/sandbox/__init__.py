"""Throw-away real servers, for the demo, tests and benchmarks."""
