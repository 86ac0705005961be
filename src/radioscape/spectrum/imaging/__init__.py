"""Spectrograms whose time and frequency resolution is independent of the sample rate."""
