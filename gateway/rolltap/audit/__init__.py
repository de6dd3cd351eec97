"""What `rolltap verify` checks in a store."""
