"""`jit`: from a Python function and its arguments to a compiled program, and back to torch or NumPy."""
