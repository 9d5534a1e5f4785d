"""16-bit floats: where they round, and what that costs."""
