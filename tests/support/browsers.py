"""What tests and benchmarks share in starting a browser."""

# With these, Chromium calls no host of its own accord.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
