"""The running gateway, apart from HTTP: live sessions, the calls in them, and the turn itself."""
