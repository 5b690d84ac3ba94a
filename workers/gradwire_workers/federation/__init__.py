"""The settings and array mathematics of federation. It knows no rule, and nothing of sessions."""
