"""Plots of a site and its tracks."""
