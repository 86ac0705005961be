"""Seeded simulation of waveforms, scenes and receiver impairments."""
