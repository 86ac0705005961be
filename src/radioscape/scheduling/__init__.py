"""Hop planning for the perception radio, and wake scheduling for the receivers."""
