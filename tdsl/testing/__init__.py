"""Tells whether compiled results are right, and if not, why."""

from tdsl.testing.verify import verify

__all__ = ["verify"]
