"""Finds the fastest config of each kernel by measuring, and remembers it."""
