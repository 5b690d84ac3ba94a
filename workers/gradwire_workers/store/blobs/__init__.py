"""Large bodies."""
