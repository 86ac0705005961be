"""The default tracker's causal filters: a grid-based Bayes filter for people and a Kalman filter for link baselines."""
