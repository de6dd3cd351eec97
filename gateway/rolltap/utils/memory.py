"""Decides when a gateway collects garbage, and gives its free memory back to the system."""

import ctypes

# The net growth, in objects, after which a gateway's own process collects garbage.
COLLECT_AFTER = 500_000


def release_free_memory() -> None:
    """Return freed memory to the system, if the allocator is glibc's. A tokenizer leaves over 100 MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
