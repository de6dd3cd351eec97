"""Runs the environments of the verifiers library, in processes of their own."""
