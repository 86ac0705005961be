"""Fixtures that tests, benchmarks and the soak test share."""
