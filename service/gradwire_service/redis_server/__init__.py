"""The built-in Redis."""
