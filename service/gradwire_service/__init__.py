"""The HTTP service. It keeps no state: sessions live in Redis, and workers do the arithmetic."""
