"""`rolltap doctor` checks a template and an engine before a run; `rolltap verify` checks a store after it."""
