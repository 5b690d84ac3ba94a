"""Sessions in Redis: a snapshot plus a log each, and the scripts that alone may change them."""
