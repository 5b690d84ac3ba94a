"""Contributions and rounds."""
