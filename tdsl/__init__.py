"""A small dataflow language for tensor programs."""
