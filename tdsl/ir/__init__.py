"""The data that every stage shares, and its NumPy meaning."""
