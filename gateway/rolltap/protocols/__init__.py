"""Wire formats, each translating requests to the neutral chat types, and replies back."""
