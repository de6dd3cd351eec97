"""What `rolltap doctor` finds out before a run: of the template, and of the engine."""
