"""Connections to Redis: topologies, retries, scripts and the names of keys."""
