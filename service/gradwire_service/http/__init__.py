"""Requests in, responses out: access, limits, bodies and connections."""
