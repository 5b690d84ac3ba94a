"""A rule and an aggregator for gradwire. `pyproject.toml` names their entry points."""
