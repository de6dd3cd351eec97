"""The HTTP server: routes for agents and for trainers, and the keys that open them."""
