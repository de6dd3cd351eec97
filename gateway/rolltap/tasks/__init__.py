"""Task files, benchmarks and graders."""
