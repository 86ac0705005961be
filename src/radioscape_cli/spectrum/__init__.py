"""The spectrum commands."""
