"""The Tinker API, hosted or from SkyRL. It needs the `tinker` extra."""
