"""The logged changes to a session's arrays."""
