"""Asks glibc's allocator to give memory back. With another allocator, nothing happens."""

import ctypes


def release_free_memory() -> None:
    """Return freed memory to the system. Loading a tokenizer leaves over 100 MB, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
