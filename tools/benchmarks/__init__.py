"""Benchmarks on pytest-benchmark: `make bench`. All inputs are simulated, unless --survey names a file."""
