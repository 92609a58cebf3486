"""Returns free heap memory to the operating system."""

import ctypes
from typing import Final

# Only glibc has `malloc_trim`, and only glibc needs it: its `free` releases only the heap's top.
_malloc_trim: Final = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_free_memory() -> None:
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
