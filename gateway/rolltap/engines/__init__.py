"""Token IDs in, token IDs and logprobs out."""
