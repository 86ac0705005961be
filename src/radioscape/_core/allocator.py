"""Tuning of glibc's allocator. The settings are process-wide, so only applications should apply them."""

import ctypes
import sys

# mallopt options, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def retain_freed_memory() -> None:
    """Make glibc reuse large freed blocks. By default it unmaps them, so each image or message causes page faults."""
    _set_malloc_option(_M_MMAP_THRESHOLD, 32 * 2**20)
    _set_malloc_option(_M_TRIM_THRESHOLD, 128 * 2**20)
    _set_malloc_option(_M_TOP_PAD, 64 * 2**20)  # otherwise a thread's spare heap is unmapped whenever it becomes empty


def limit_malloc_arenas() -> None:
    """Use one malloc arena, since each per-thread arena retains its peak size. Call this before starting threads."""
    _set_malloc_option(_M_ARENA_MAX, 1)


def _set_malloc_option(option: int, value: int) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(option, value)
