"""Benchmarks and studies. None of it is installed."""
