import os

# Before Flower is imported, here or in any process that a test starts.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
