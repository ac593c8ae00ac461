"""Tuning the C allocator for networks on a CPU. The commands apply it; the Python API leaves it to the caller."""

import ctypes
import platform

# Parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel.

    By default each large activation is unmapped when it is freed, and causes page faults again in the next step.
    This cannot be undone: the process keeps its peak memory. Without glibc, it does nothing.

    Examples
    --------
    >>> keep_freed_memory()  # doctest: +SKIP
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
