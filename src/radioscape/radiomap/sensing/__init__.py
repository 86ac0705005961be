"""Localization of emitters from the powers that sensors at known positions measure for the same burst."""
