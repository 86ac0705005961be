"""Studies that compare methods on simulated or real data."""
