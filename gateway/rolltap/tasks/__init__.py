"""Task files and benchmarks."""
