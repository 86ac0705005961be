"""Plots of recordings. Importing a module of this package loads matplotlib, which is slow."""
