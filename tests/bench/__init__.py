"""Measures what a preload costs, on a driver that does no work. See docs/development/benchmark.md."""
