"""A fault-injection test of the platform on simulated data. See docs/evaluation/reliability.md."""
