"""Runs the samples of PyTorch's operator database against tdsl. See `python -m samples --help`."""
