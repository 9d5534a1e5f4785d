"""Tells whether compiled results are right, and if not, why."""

from tdsl.testing.arguments import arguments
from tdsl.testing.bisect import bisect
from tdsl.testing.check import check
from tdsl.testing.verify import verify

__all__ = ["arguments", "bisect", "check", "verify"]
