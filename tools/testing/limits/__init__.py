"""An input beyond each documented limit. tests/limits checks the errors; tools/benchmarks measures the rejections."""

from tools.testing.limits import platform, radiomap, recordings, scheduling, spectrum, tables, tracking  # noqa: F401
from tools.testing.limits.registry import COMMAND_CASES, SERVER_CASES

__all__ = ["COMMAND_CASES", "SERVER_CASES"]
