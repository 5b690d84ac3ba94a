"""The state machine of one session: what a command means, and what it does to the arrays. No I/O."""
