"""What each command means for a session. It does no I/O."""
