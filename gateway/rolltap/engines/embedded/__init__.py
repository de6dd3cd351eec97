"""The embedded engine: a transformers model in this process. It needs the `local` extra."""
