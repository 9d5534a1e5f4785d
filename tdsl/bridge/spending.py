"""Shares one call's time for quick searches among a model's segments, its graph breaks and its backward."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType

from tdsl.autotune.budget import Budget
from tdsl.autotune.tuner import BUDGETS
from tdsl.ir import Graph, Hints, sizes


def work_of(graph: Graph) -> int:
    """A rough weight: the elements that it computes at nominal sizes, a contraction's counting more."""
    count, total = Hints({}), 1
    for node in (node for node in graph.nodes if node.args and not node.primitive.view):
        heavy = node.primitive.contraction or node.op == "convolve"
        depth = count(sizes.product(node.args[1].shape)) ** 0.5 / 8 if heavy else 1
        total += int(count(node.size) * max(depth, 1))
    return total


@dataclass
class Purse:
    """One for each graph that Dynamo hands over. What may follow it in the same call is left a part."""

    ends_in_break: bool = False
    has_backward: bool = False
    _budget: Budget | None = None
    _was_first: bool = True

    def budget(self, share: float) -> Budget:
        """For a segment that is this share of the work left in its half of the graph.

        The call is the outermost frame of `torch.compile`, and its budget ends with that frame. Other graphs
        are taken to be as much work as this one, and a backward to be twice its forward.
        """
        frame: FrameType | None = sys._getframe()
        call = None
        while frame is not None:
            call = frame if frame.f_code.co_name == "compile_wrapper" else call
            frame = frame.f_back
        if call is None:  # a backward pass, which spends what its forward left
            self._budget = self._budget or Budget()
            share /= 1 if self._was_first else 2
        else:
            first, self._budget = call.f_locals.setdefault("tdsl's budget", (self, Budget()))
            self._was_first = first is self
            share /= (2 if self.ends_in_break else 1) * (3 if self.has_backward else 1)
        # Or a model of many equal segments would give none of them the time for one search.
        return Budget(max(self._budget.left * share, BUDGETS["quick"]), self._budget)
