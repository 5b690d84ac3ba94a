"""Runs commands on one device: a cache of sessions, batched launches and group commit."""
