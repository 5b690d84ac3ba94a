"""What a session is: its settings, its metadata, its arrays and its log entries. It does no I/O."""
