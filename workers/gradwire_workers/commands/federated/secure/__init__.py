"""The server's side of secure aggregation. The arithmetic is in `gradwire.secure`."""
