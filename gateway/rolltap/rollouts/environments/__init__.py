"""Hosts for the environments of other ecosystems: OpenEnv and verifiers."""
