"""Readers of surveys, scans and points from tables and log files."""

from radioscape.radiomap.reading.files import read_points, read_scans, read_survey

__all__ = ["read_points", "read_scans", "read_survey"]
