"""Where the training loop's batches come from: rollouts, a store's records, or examples to imitate."""
