"""Messages to token IDs with the model's own chat template, and sampled IDs back to a message."""
