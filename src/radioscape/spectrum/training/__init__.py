"""Model training. This package requires the `learn` extra."""
