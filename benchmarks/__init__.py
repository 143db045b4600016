"""Benchmarks against other frameworks (peers). See docs/performance.md for the results."""
