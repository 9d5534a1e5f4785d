"""Compiling, loading and launching kernels."""

from tdsl.runtime import forks  # noqa: F401 (a process may fork before its first call)
