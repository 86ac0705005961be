"""Spectrum classification: recordings, transforms, models, simulation and training."""
