"""16-bit floats: where they round, and what that costs."""

from tdsl.fp16.auditing import audit
from tdsl.fp16.loss_scale import LossScale

__all__ = ["LossScale", "audit"]
