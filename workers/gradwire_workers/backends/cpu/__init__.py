"""The NumPy and Numba backends."""
