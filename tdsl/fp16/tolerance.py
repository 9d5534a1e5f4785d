"""How far each element of a correct result may lie from the reference.

Worst-case bounds grow useless with depth, so the graph is evaluated several times side by side, with
noise of the size of each rounding, and the spread of the results is measured. A value here is a stack
of runs, as `runs.py` has them.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from tdsl.fp16.orders import rivals
from tdsl.fp16.runs import (
    DOUBT,
    RUNS,
    all_runs,
    as_exact,
    disturbed,
    half_step,
    in_doubt,
    noise_for,
    perturbed,
    rounded_to,
    spread_of,
    tolerance_of,
    typical,
    unknown,
    unlike,
)
from tdsl.fp16.sums import accumulated, roundoff, scattered
from tdsl.ir import (
    DType,
    Graph,
    Node,
    Sizes,
    ancestors,
    control,
    dtypes,
    formulas,
    grouped,
    prims,
    routines,
    sizes,
)
from tdsl.ir.rules import PRIMITIVES

_CORRECTLY_ROUNDED = {"add", "sub", "mul", "mul_zero", "div", "sqrt", "fma", "const", "convert"}
_EXACT = {"neg", "abs", "floor", "ceil", "round", "fmod", "copysign", "maximum", "minimum", "where"}
_EXACT |= {"astype", "bitcast"}
_CURVED = {"exp", "expm1", "sigmoid", "tanh", "erf"}
#: One operation's noise, in roundoffs. Attention's exp on a GPU rounds x·log2(e), so loses more as |x| grows.
_ROUNDING, _LIBRARY, _PER_EXPONENT = 0.5, 1.25, 0.25

#: For a function with a pole, a jump or an end to its domain: the distance of its arguments from there.
_EDGES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10"), lambda x: x),
    **dict.fromkeys(("asin", "acos", "acosh", "atanh"), lambda x: np.abs(x) - 1),
    **dict.fromkeys(("div", "copysign"), lambda a, b: b),
    "log1p": lambda x: x + 1,
    "tan": np.cos,
    "pow": lambda a, b: np.where((b > 0) & (b == np.floor(b)), 1, a),
    "atan2": lambda y, x: np.where(x > 0, np.hypot(x, y), y),
    "fmod": lambda a, b: np.sin(np.pi * a / b),
}


@dataclass(frozen=True)
class Tolerances:
    """Each output's exact value, and its tolerance, which is inf where anything may happen."""

    exact: list[np.ndarray]
    tolerance: list[np.ndarray]
    #: Where a value first grew too large for each dtype.
    overflows: Mapping[DType, Node]


def bounds(graph: Graph, inputs: Sequence[Any], known: Sizes, tf32: bool = False) -> Tolerances:
    """`graph` has no gradients or branches, and has not been widened. Requirements are not checked."""
    graph = control.everywhere(graph, _without_attention)
    evaluator = _Runs(known, tf32, set(graph.inputs))
    with np.errstate(all="ignore"):
        stacks = graph.evaluate(
            (as_exact(x, n.dtype)[None] for n, x in zip(graph.inputs, inputs)), evaluator.step
        )
        tolerance = [np.asarray(tolerance_of(runs, node.dtype)) for runs, node in zip(stacks, graph.outputs)]
    return Tolerances([np.array(runs[0]) for runs in stacks], tolerance, evaluator.overflows)


def _without_attention(graph: Graph) -> Graph:
    def spelled_out(old: Node, node: Node) -> Node:
        if node.op not in ("attend", "attend_statistic"):
            return node
        scores, last = node.args[0], [node.args[0].ndim - 1]
        scores = _summed_again(scores) if node.params.get("part") in ("peak", "log_sum") else scores
        peak = prims.reduce("max", scores, last)
        peak = formulas.op("where", formulas.op("lt", formulas.op("abs", peak), math.inf), peak, 0)
        weights = formulas.op("exp", formulas.op("sub", scores, formulas.unreduce(peak, last, scores.shape)))
        total = prims.reduce("sum", weights, last)
        some = formulas.op("where", formulas.op("eq", total, 0), 1, total)
        if node.op == "attend_statistic":
            both = formulas.op("add", peak, formulas.op("log", some))
            return {"peak": peak, "log_total": formulas.op("log", total), "log_sum": both}[node["part"]]
        total = some if node.args[2:] else total
        weights = formulas.op("div", weights, formulas.unreduce(total, last, scores.shape))
        for scale in node.args[2:]:
            weights = formulas.op("mul", weights, prims.convert(scale, weights.dtype))
        product = prims.contract(prims.convert(weights, node.args[1].dtype), node.args[1], node["batch"], 1)
        return replace(product, dtype=node.dtype, params={**product.params, "by_tiles": True})

    return graph.rewrite(spelled_out) if control.contains(graph, "attend", "attend_statistic") else graph


def _summed_again(scores: Node) -> Node:
    """A copy with roundings of its own: the gradient's kernels need not add in the order of the forward's."""
    chain = ancestors([scores], stop=lambda node: node.primitive.contraction and not prims.is_transient(node))
    fresh = control.between([node for node in chain if prims.is_transient(node)], [scores])
    copies: dict[Node, Node] = {}
    for node in filter(fresh.__contains__, chain):
        copies[node] = replace(node, args=tuple(copies.get(arg, arg) for arg in node.args))
    return copies.get(scores, scores)


def resolution(dtype: DType) -> float:
    """A tolerance below this leaves a result no room but to be 0, give or take what underflows."""
    if not dtype.is_float:
        return 0.5
    flushed = 2.0**30 * float(np.finfo(dtypes.widened(dtype).numpy).smallest_normal)
    return max(2 * float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal), flushed)


def least_tolerance(exact: np.ndarray, dtype: DType) -> np.ndarray:
    """That of values which nothing has disturbed."""
    with np.errstate(all="ignore"):
        return tolerance_of(exact[None], dtype)


def _stretched(op: str, runs: np.ndarray) -> np.ndarray:
    """Where noise is too large for a curve to look straight, visits both ends of what it could reach."""
    spread = spread_of(runs)
    if not np.any(spread > 0.25):
        return runs
    runs, reach = runs.copy(), np.where(spread > 0.25, DOUBT * spread, 0)
    runs[2] += reach
    runs[3] -= reach
    if not op.startswith("exp"):  # in a loop this is chaos, of which a few runs say nothing
        runs[-1] = np.where((reach > 0) & (np.abs(runs[0]) < reach + 5), math.nan, runs[-1])
    return runs


def _switched(node: Node, args: Sequence[np.ndarray]) -> np.ndarray | None:
    """For an operation that chooses between values, where it might choose otherwise."""
    if node.op in ("maximum", "minimum"):
        return in_doubt(np.where(args[0] == args[1], 0, args[0] - args[1]))
    for arg, x in zip(node.args, args) if node.op in ("where", "mul", "mul_zero") else ():
        while arg.primitive.view or arg.op in ("convert", "astype"):
            arg = arg.args[0]
        if arg.dtype.kind == "bool" and len(x) > 1:
            return (x[1:] != x[0]).any(0)
    return None


def _meaning(node: Node, args: Sequence[np.ndarray]) -> np.ndarray:
    count = max(map(len, args), default=1)
    if node.primitive.pointwise:
        return as_exact(node.primitive.meaning(node, *args), node.dtype)
    runs = [node.primitive.meaning(node, *(x[run % len(x), ...] for x in args)) for run in range(count)]
    return as_exact(np.stack(runs) if count > 1 else np.asarray(runs[0])[None], node.dtype)


@dataclass
class _Runs:
    known: Sizes
    tf32: bool
    stored: set[Node]  # the outermost graph's inputs; those of a loop's body need not be rounded
    overflows: dict[DType, Node] = field(default_factory=dict)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _sized: dict[Node, Node] = field(default_factory=dict)

    def step(self, node: Node, args: list[Any]) -> Any:
        if node.op == "scan":
            return self._scan(node, args)
        if node.op == "call_torch":
            return self._call_torch(node, args)
        if node.op in ("pick", "require"):
            return args[0][node["index"]] if node.op == "pick" else args[0]
        if node not in self._sized:
            self._sized[node] = node.map_sizes(lambda size: sizes.evaluate(size, self.known))
        return self._value(self._sized[node], args)

    def _scan(self, node: Node, args: list[np.ndarray]) -> list[np.ndarray]:
        carries, xs, consts = control.scan_parts(node, args)
        if node["length"] is None:
            return self._while(node, carries, consts)
        length, count = sizes.evaluate(node["length"], self.known), node["carries"]
        stacks = [
            as_exact(np.zeros((RUNS, length, *(sizes.evaluate(n, self.known) for n in y.shape))), y.dtype)
            for y in node["body"].outputs[count:]
        ]
        for step in range(length)[:: -1 if node["reverse"] else 1]:
            results = node["body"].evaluate([*carries, *(x[:, step] for x in xs), *consts], self.step)
            carries = results[:count]
            for stack, y in zip(stacks, results[count:]):
                stack[:, step] = y
        return [*carries, *stacks]

    def _while(self, node: Node, carries: list[np.ndarray], consts: list[np.ndarray]) -> list[np.ndarray]:
        """All runs take the exact one's turns. If rounding could change their number, nothing is known."""
        doubt = carries[0].any() != carries[0].all()
        while carries[0][0]:
            carries = node["body"].evaluate([*carries, *consts], self.step)
            doubt |= carries[0].any() != carries[0].all()
        return [*map(unknown, carries)] if doubt else carries

    def _grouped(self, node: Node, a: np.ndarray, b: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        runs = as_exact(np.zeros((RUNS, *node.shape)), node.dtype)
        for plain, left, right, place in grouped.pieces(node, a.shape[1:], offsets[0]):
            runs[:, *place] = self._value(plain, [a[:, *left], b[:, *right]])
        return runs if (offsets == offsets[0]).all() else unknown(runs)

    def _call_torch(self, node: Node, args: list[np.ndarray]) -> list[np.ndarray]:
        """Its arguments may be off by a few roundings, and each result by a few of its typical size."""
        args = [perturbed(x, np.abs(x[0]), arg.dtype) for x, arg in zip(args, node.args)]
        each = ([x[run % len(x), ...] for x in args] for run in range(RUNS))
        results = zip(*(routines.in_numpy(node, self.known, one) for one in each))
        stacks = [
            (as_exact(np.stack(runs), dtype), dtype) for runs, (_, dtype) in zip(results, node["types"])
        ]
        return [perturbed(x, np.abs(x[0]) + typical(x[0]), dtype) for x, dtype in stacks]

    def _value(self, node: Node, args: list[np.ndarray]) -> np.ndarray:
        op, dtype = node.op, node.dtype
        if grouped.is_grouped(node):
            return self._grouped(node, *args)
        if op == "const" and node.shape:
            scalar = self._value(replace(node, shape=()), args)
            return np.broadcast_to(scalar.reshape(-1, *[1] * node.ndim), (len(scalar), *node.shape))  # type: ignore[arg-type]
        if op == "contract" and dtype.is_float:
            args = [self._operand(arg, x, node) for arg, x in zip(node.args, args)]
        if op in ("floor", "ceil", "round", "astype", "convert") and len(args[0]) > 1:
            args = [self._nudged(node, args[0])]
        if op in _CURVED and len(args[0]) > 1:
            args = [_stretched(op, args[0])]
        if node.primitive.library and dtype.is_float and not node.primitive.moves:
            # A routine is taken to give the exact result for arguments that are off by a few roundings.
            args = [perturbed(x, np.abs(x[0]), dtypes.widened(dtype)) for x in args]
        runs = _meaning(node, args)
        if op in ("eq", "ne", "lt", "le") and len(runs) > 1 and node.args[0].dtype.kind != "bool":
            return self._tipped(runs, *args)
        if op in ("and", "or", "xor") and dtype.kind == "bool" and min(map(len, args)) > 1:
            return _either_way(node, runs, *args)
        if op == "reduce" and node["kind"] in ("max", "min"):
            return self._contested(node, runs, args[0]) if len(runs) > 1 and dtype.kind != "bool" else runs
        if op == "scatter" and node["mode"] == "set":
            return runs if node["unique"] else self._raced(node, runs, args)
        if op == "scatter" and node["mode"] in ("max", "min"):
            return _outbid(node, runs, args) if len(runs) > 1 and dtype.kind != "bool" else runs
        if op == "argsort" and len(runs) > 1 and runs.size:
            return _reordered(node, runs, args[0], self.random)
        if op == "gather" and (order := node.args[-1]).op == "argsort" and order.args == node.args[:1]:
            return _sorted_values(node, runs, args[0], args[-1])
        if op == "gather" and dtype.kind != "bool" and runs.size and args[0].size:
            return _misread(node, runs, args[0][0], args[1:])
        if op == "bitcast" and not dtype.is_float and (lost := np.isnan(args[0]).any(0)).any():
            runs = all_runs(runs)  # the reference does not keep a NaN's sign or payload
            runs[2] = np.where(lost, runs[0] ^ np.iinfo(runs.dtype).min, runs[2])
        if not dtype.is_float:
            return runs
        if op in ("reduce", "cumulate", "contract", "scatter"):
            noise = noise_for(runs[0], int(self.random.integers(2**63)))
            noise += noise_for(self.random.random(runs.shape[1:]), 0)  # equal sums may differ in their order
            noise /= spread_of(noise)  # or the two might cancel in every run
            size = accumulated(node, runs[0], [x[0] for x in args], DOUBT)
            runs = self._in_float32(node, disturbed(runs, size, noise))
            if not np.isfinite(runs[0]).all():
                finite = [np.nan_to_num(x[0], posinf=0, neginf=0) for x in args]
                size = accumulated(node, np.zeros(runs.shape[1:]), finite, DOUBT)
            # Where finite terms can overflow, their order decides between a number, an infinity and NaN.
            runs[-1] = np.where(np.isinf(size), unlike(runs[0]), runs[-1])
            return _strayed(node, runs, args) if op == "scatter" and node.args[-1].op == "argsort" else runs
        fills = (
            op == "pad" and math.isfinite(node["value"]) and np.float32(node["value"]).item() != node["value"]
        )
        if fills or op in _CORRECTLY_ROUNDED or not (node.primitive.moves or op in _EXACT):
            runs = self._inexact(node, runs, args)
        if op == "copysign" and (unsigned := np.isnan(args[1][0])).any():  # a NaN's sign is anyone's
            runs = all_runs(runs)
            runs[2] = np.where(unsigned, -runs[0], runs[2])
        if len(runs) == 1:
            return runs
        if op in ("sin", "cos"):  # an angle that is lost may give any value, and the same for all elements
            lost = DOUBT * spread_of(args[0]) > math.pi
            runs[2], runs[3] = np.where(lost, 1, runs[2]), np.where(lost, -1, runs[3])
        if (switched := _switched(node, args)) is not None and switched.any():
            # The value that was not chosen may matter, and all of its uncertainty with it.
            doubt = sum(spread_of(x) for x in args if x.dtype.kind == "f") * np.sign(noise_for(runs[0], 5)[1])
            runs[5] += np.where(switched, doubt, 0)
        if op in _EDGES and any(len(x) > 1 for x in args):
            runs[-1] = np.where(in_doubt(_EDGES[op](*args)), unlike(runs[0]), runs[-1])
        return runs

    def _inexact(self, node: Node, runs: np.ndarray, args: list[np.ndarray]) -> np.ndarray:
        dtype = dtypes.widened(node.dtype)
        size = roundoff(dtype) * np.abs(runs[0])
        correct = node.op in _CORRECTLY_ROUNDED or node.op == "pad"
        if correct and (dtype is dtypes.float32 or node.op in ("const", "convert")):
            inexact = (rounded_to(runs[0], dtype) != runs[0]) | ((runs[0] != 0) & (size < 2.0**-150))
            if len(runs) == 1 and not inexact.any():
                return runs
            size = size * inexact
        size = size * (_ROUNDING if correct else _LIBRARY)
        if node.op in ("exp", "sigmoid"):
            exponent = np.abs(args[0][0]) if node.op == "exp" else np.maximum(-args[0][0], 0)
            size = size * (1 + _PER_EXPONENT * np.minimum(exponent, 750))
        noise = noise_for(runs[0], zlib.crc32(node.op.encode()))
        if correct and dtype is dtypes.float32:
            noise[1] = 0
        return self._in_float32(node, disturbed(runs, size, noise))

    def _in_float32(self, node: Node, runs: np.ndarray) -> np.ndarray:
        """Rounds run 1, which so shows the drift that noise lacks, and flushes it as a GPU may."""
        dtype = dtypes.widened(node.dtype)
        plain = self._stored(runs[1], dtype, node)
        runs[1] = np.where(np.abs(plain) < np.finfo(dtype.numpy).smallest_normal, plain * 0, plain)
        return runs

    def _stored(self, x: np.ndarray, dtype: DType, node: Node) -> np.ndarray:
        rounded = rounded_to(x, dtype)
        if dtype not in self.overflows and np.any(np.isinf(rounded) & np.isfinite(x)):
            self.overflows[dtype] = node
        return rounded

    def _operand(self, arg: Node, runs: np.ndarray, node: Node) -> np.ndarray:
        """A contraction rounds its operands to 16 bits; TF32 has the digits of float16, and truncates."""
        dtype = arg.dtype
        if self.tf32 and dtype is dtypes.float32:
            cut = (runs[1 % len(runs)].astype(np.float32).view(np.int32) & -(1 << 13)).view(np.float32)
            runs = disturbed(runs, 2.0**-10 * np.abs(runs[0]), noise_for(runs[0], 2))
            runs[1] = cut
            return runs
        while arg.primitive.view and arg.op != "pad":
            arg = arg.args[0]
        if not dtype.is_narrow or arg.op == "astype" or arg in self.stored:
            return runs
        rounded = self._stored(runs[1 % len(runs)], dtype, node)
        if len(runs) == 1 and np.array_equal(rounded, runs[0]):
            return runs
        size = np.minimum(0.75 * half_step(runs[0], dtype), np.abs(runs[0]))
        noise = noise_for(runs[0], 3)
        if node.params.get("by_tiles"):  # each under the maximum so far: equal weights may round apart
            noise[RUNS // 2 :] = noise_for(self.random.random(runs.shape[1:]), 0)[RUNS // 2 :]
        runs = disturbed(runs, size, noise)
        runs[1] = rounded
        return runs

    def _nudged(self, node: Node, runs: np.ndarray) -> np.ndarray:
        """Pushes the argument of a step function both ways, so that a step within reach is taken."""
        dtype = node.dtype
        if not node.args[0].dtype.is_float or (node.op == "convert" and dtype.is_float):
            return runs
        rounds, draws = node.op == "astype" and dtype.is_float, noise_for(runs[0], 4)
        step = 2 * half_step(runs[0], dtype) if rounds else 1
        push = np.fmin(DOUBT * spread_of(runs), step) * np.sign(draws[1])
        # Roundings take turns among the runs, so that two of them seldom cancel in a sum.
        first = 2 + 2 * np.argmax(draws[2:5], 0) if rounds else 2
        runs = all_runs(runs)
        for run in range(2, RUNS):  # added to a run's own error, a push might cancel it
            pushed = (first == run - run % 2) & (np.abs(runs[run] - runs[0]) < np.abs(push))
            runs[run] = np.where(pushed, runs[0] + (-push if run % 2 else push), runs[run])
        return runs

    def _tipped(self, runs: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Gives each comparison that is in doubt the other answer: in run 2 all of them, in run 3 some."""
        doubt = in_doubt(np.where(a == b, 0, np.subtract(a, b, dtype=np.float64)))
        runs[2] = np.where(doubt, ~runs[0], runs[2])
        runs[3] = np.where(doubt & (self.random.random(doubt.shape) < 0.5), ~runs[0], runs[3])
        return runs

    def _contested(self, node: Node, runs: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Moves a maximum that has a close second off its element, so that `x == max(x)` is in doubt."""
        axes, reach = node["axes"], DOUBT * spread_of(x)
        signed = x[0] * (1.0 if node["kind"] == "max" else -1.0)
        close = ~(signed + reach < np.max(signed - reach, axes, keepdims=True, initial=-math.inf))
        push = np.max(np.where(close, reach, 0), axes, initial=0) * (close.sum(axes) > 1) / DOUBT
        runs[4] += np.nan_to_num(push if node.dtype.is_float else np.ceil(push)).astype(runs.dtype)
        return runs

    def _raced(self, node: Node, runs: np.ndarray, args: list[np.ndarray]) -> np.ndarray:
        """Of several updates of one place, any may be kept."""
        base, updates, *indices = (x[0, ...] for x in args)
        kept = PRIMITIVES["gather"].meaning(replace(node, shape=updates.shape), runs[0, ...], *indices)
        same = (updates == kept) | ((updates != updates) & (kept != kept))
        if same.all():
            return runs
        gaps = np.where(same, 0, np.abs(np.subtract(updates, kept, dtype=np.float64)))
        reach = scattered(node, np.zeros(base.shape), gaps, *indices)
        runs = all_runs(runs)
        runs[2] = runs[2] ^ (reach > 0) if node.dtype.kind == "bool" else runs[2] + reach.astype(runs.dtype)
        return runs


def _either_way(node: Node, runs: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Two truths in doubt may meet in any way, and not only in those that these few runs happened on."""
    ways = [node.primitive.meaning(node, x, y) for x in (a.all(0), a.any(0)) for y in (b.all(0), b.any(0))]
    missed = np.any(np.not_equal(ways, runs[0]), 0) & np.all(runs == runs[0], 0)
    runs[5] = np.where(missed, ~runs[0], runs[5])
    return runs


def _misread(node: Node, runs: np.ndarray, table: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """An index in doubt may name any place, and not only those that these few runs happened on."""
    doubt = np.any([(index != index[0]).any(0) for index in indices], 0)
    if doubt.any():
        finite = np.nan_to_num(table.astype(np.float64), posinf=0, neginf=0)
        push = np.multiply.outer(doubt, np.ptp(finite, tuple(node["axes"])) / 4)
        runs[4] += (push if node.dtype.is_float else np.ceil(push)).astype(runs.dtype)
    return runs


def _outbid(node: Node, runs: np.ndarray, args: list[np.ndarray]) -> np.ndarray:
    """As `_contested`, for a scatter of maxima or minima."""
    sign, indices = 1.0 if node["mode"] == "max" else -1.0, [index[0, ...] for index in args[2:]]
    (x, x_reach), (new, new_reach) = ((sign * one[0, ...], DOUBT * spread_of(one)) for one in args[:2])
    floor = scattered(node, x - x_reach, new - new_reach, *indices, mode="max")
    floors = PRIMITIVES["gather"].meaning(replace(node, shape=new.shape), floor, *indices)
    stays, enters = ~(x + x_reach < floor), ~(new + new_reach < floors)
    reach = scattered(node, np.where(stays, x_reach, 0), np.where(enters, new_reach, 0), *indices, mode="max")
    push = np.where(scattered(node, 1.0 * stays, 1.0 * enters, *indices) > 1, reach / DOUBT, 0)
    runs[4] += np.nan_to_num(push if node.dtype.is_float else np.ceil(push)).astype(runs.dtype)
    return runs


def _reordered(node: Node, runs: np.ndarray, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Elements that are too close to tell apart take turns at each of their places, as far as runs last.

    Each group has its own order of turns, or two swaps that cancel in a sum would do so in every run.
    """
    order = node.primitive.meaning(replace(node, shape=x.shape[1:]), x[0])
    ranked = np.take_along_axis(x, order[None], -1).astype(np.float64)
    if node["descending"]:
        ranked = -np.nan_to_num(ranked, nan=math.inf, posinf=math.inf, neginf=-math.inf)
    first, count = (part[..., : runs.shape[-1]] for part in rivals(ranked, DOUBT * spread_of(ranked)))
    for run, shifts in enumerate(1 + random.random((RUNS - 2, *first.shape)).argsort(0), 2):
        turn = first + (np.arange(runs.shape[-1]) - first + np.take_along_axis(shifts, first, -1)) % count
        runs[run] = np.where(count > 1, np.take_along_axis(order, turn, -1), runs[run])
    return np.where(count < RUNS, runs, unknown(runs))


def _sorted_values(node: Node, runs: np.ndarray, x: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Whichever element takes a place, its value lies between those of the rows moved down and up."""
    if not (doubt := (order != order[0]).any(0)).any():
        return runs
    spread, moved = spread_of(x), x.astype(np.float64)
    moved[4], moved[5] = (np.where(np.isinf(spread), way * spread, x[0] + way * spread) for way in (1, -1))
    moved = np.sort(moved)[..., :: -1 if node.args[-1]["descending"] else 1][..., : runs.shape[-1]]
    if not node.dtype.is_float:
        least, most = (prims.identity_of(kind, node.dtype) for kind in ("max", "min"))
        moved[4], moved[5] = np.clip([np.ceil(moved[4]), np.floor(moved[5])], least, most)
    runs[1:] = np.where(doubt, moved[1:].astype(runs.dtype), runs[1:])
    return runs


def _strayed(node: Node, runs: np.ndarray, args: list[np.ndarray]) -> np.ndarray:
    """The gradient of a sort. Where it is not known who takes a place, any of the row may get its share."""
    lost = args[-1][-1] >= runs.shape[-1]
    runs[4] += np.max(np.where(lost, np.abs(args[1][0]), 0), -1, keepdims=True, initial=0) / 4
    return runs
