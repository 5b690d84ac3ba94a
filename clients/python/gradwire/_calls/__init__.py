"""Every call of the SDK, written once as a plan."""
