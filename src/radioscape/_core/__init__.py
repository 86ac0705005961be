"""Utilities that all domains share."""
