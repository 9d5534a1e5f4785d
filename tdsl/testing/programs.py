"""A random program with all that decides how it is compiled, and the Hypothesis strategy for one."""

from __future__ import annotations

import itertools
import linecache
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from tdsl.lang import finfo
from tdsl.lang.operands import to_dtype
from tdsl.passes import pipeline
from tdsl.testing.statements import write_statements
from tdsl.testing.writer import LONG, Data, Writer

_MOST_STATEMENTS = 9
#: A program's statements times the length of its long axis; a derivative counts as four statements.
_MOST_WORK = 300_000


@dataclass(frozen=True)
class Case:
    #: Defines `program`, in which `xp` is either tdsl or NumPy, and `at(x)` is `x.at`.
    source: str
    arguments: Mapping[str, Data | int | float]
    #: The dtype that each result should have, where that is known.
    results: tuple[str, ...] = ()
    seed: int = 0
    #: Whether floats include some NaNs and infinities.
    special: bool = False
    #: How many times the program is differentiated.
    order: int = 0
    donate: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    #: Seeds the configs, the width of offsets and the instruction set; 0 takes the untuned ones.
    tuning: int = 0
    #: How many of the derivatives, the last ones, are left to torch's autograd.
    by_torch: int = 0
    #: The arguments that it is not differentiated by.
    constant: tuple[str, ...] = ()
    #: Whether the module that `export` writes runs in place of the function, where there is triton.
    exported: bool = False
    #: Whether each contraction that can go to the vendor's GEMM does.
    vendor: bool = False
    #: The arguments whose axes lie in memory in another order.
    permuted: tuple[str, ...] = ()
    #: The arguments that `jit` is told are constant, unless they are donated.
    promised: tuple[str, ...] = ()

    def __str__(self) -> str:
        """Python for this case."""
        values = [(f.name, getattr(self, f.name), f.default) for f in fields(self)[1:]]
        rest = "".join(f"    {name}={value!r},\n" for name, value, default in values if value != default)
        return f'Case(\n    """\\\n{self.source}""",\n{rest})'

    def define(self, scope: dict[str, Any], annotated: bool) -> Callable[..., Any]:
        name = f"<program {zlib.crc32(self.source.encode()):08x}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(keepends=True), name)
        text = self.source if annotated else f"def program({', '.join(self.arguments)}):\n{self.body}"
        exec(compile(text, name, "exec", dont_inherit=True), scope)
        return scope["program"]

    @property
    def body(self) -> str:
        return self.source.partition("\n")[2]

    @property
    def has_slopes(self) -> bool:
        """Whether finite differences can be taken: an offset makes a step too long, and a mask loses it."""
        far = any(isinstance(x, Data) and x.kind in ("offset", "mask") for x in self.arguments.values())
        return not far and not re.search(r"-1e\d|finfo", self.source)

    def simpler(self) -> Iterator[Case]:
        """Cases with one option or one result fewer, or that return an earlier value."""
        options = (option for option in fields(self)[3:] if getattr(self, option.name) != option.default)
        yield from (replace(self, **{option.name: option.default}) for option in options)  # type: ignore[arg-type]
        returned = _mentions(self.source.splitlines()[-1])[1:]
        for name in re.findall(r"^    (v\d+) =", self.source, re.MULTILINE):
            if [name] != returned:
                yield self._returning([name])
        for n in range(len(returned)) if len(returned) > 1 else ():
            yield self._returning(returned[:n] + returned[n + 1 :])

    def _returning(self, names: list[str]) -> Case:
        """Without the statements and arguments that these results do not need."""
        needed, kept = set(names), [f"    return {', '.join(names)},\n"]
        for block in re.findall(r"^    \S.*\n(?:     .*\n)*", self.body, re.MULTILINE)[-2::-1]:
            if _mentions(block.replace("def ", ""))[0] in needed:
                kept.insert(0, block)
                needed.update(_mentions(block))
        parameters = re.findall(r"(\w+): ([\w.]+(?:\[.*?\])?)", self.source.partition("\n")[0])
        needed.update(_mentions(" ".join(spec for name, spec in parameters if name in needed)))
        head = ", ".join(f"{name}: {spec}" for name, spec in parameters if name in needed)
        return replace(
            self,
            source="".join([f"def program({head}):\n", *kept]),
            arguments={name: x for name, x in self.arguments.items() if name in needed},
            results=(),
            donate=tuple(name for name in self.donate if name in needed),
        )

    def values(self) -> list[Any]:
        """The arguments, afresh."""
        return [self._array(name, x) if isinstance(x, Data) else x for name, x in self.arguments.items()]

    def memory_order(self, name: str, rank: int) -> list[int]:
        """An argument's axes, from the outermost in memory."""
        others = [*itertools.permutations(range(rank))][1:] if name in self.permuted else []
        chosen = zlib.crc32(f"{self.seed} {name}".encode())
        return list(others[chosen % len(others)] if others else range(rank))

    def _array(self, name: str, data: Data) -> np.ndarray:
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        dtype, shape = to_dtype(data.dtype), data.shape
        values: Any
        limit = int(data.limit)
        if data.kind == "distinct":
            values = random.permutation(limit)[: math.prod(shape)].reshape(shape)
            values = values - limit * random.integers(2, size=shape)
        elif data.kind in ("indices", "bound"):
            values = random.integers(*((-limit, limit) if data.kind == "indices" else (0, limit + 1)), shape)
        elif data.kind == "offsets":
            values = np.sort(random.integers(0, limit + 1, shape))
        elif data.kind == "mask":
            hidden = (random.random(shape) < 0.3) | (random.random((*shape[:-1], 1)) < 0.3)
            values = hidden * max(-float(limit), finfo(dtype).min)
        elif data.kind == "offset" and dtype.is_float:  # 16 bits must still hold the noise
            values = min(limit, 0.25 / finfo(dtype).eps) + random.standard_normal(shape)
        elif data.kind == "offset":
            values = limit + random.integers(0, 3, shape)
        elif dtype.is_float:
            values = (
                random.integers(-3, 4, shape) / 2 if data.kind == "tied" else random.standard_normal(shape)
            )
            odd = (random.random(shape) < 0.05) & self.special
            values = np.where(odd, random.choice([math.nan, math.inf, -math.inf, -math.inf], shape), values)
        else:
            values = random.integers(0, 2, shape) if dtype.kind == "bool" else random.integers(-9, 10, shape)
            if data.kind != "tied" and dtype.kind != "bool":
                values = values * random.integers(1, 14, shape)
        return np.array(values).astype(dtype.numpy)


def _mentions(text: str) -> list[str]:
    return re.findall(r"\b[A-Za-z]\w*", text)


@st.composite
def cases(draw: Any, longest: int = max(LONG)) -> Case:
    w = Writer(draw, longest)
    affordable = _MOST_WORK // max(w.long, 1)
    write_statements(w, min(affordable, _MOST_STATEMENTS))
    if not w.values:
        w.let(f"-{w.argument((3,), w.float)}", (3,), w.float)
    uses = _mentions("\n".join(w.lines))
    results = [x for x in w.values if uses.count(x.text) == 1]
    if w.one_in(3):
        results.append(w.choose([*w.values, *w.inputs][::-1]))
    w.write(f"return {', '.join(map(str, results))},")
    uses += _mentions(" ".join(spec for spec, _ in w.parameters.values()))
    parameters = {s.name: (s.name, n) for s, n in w.sizes.items() if s.name in uses} | w.parameters
    parameters |= {"s": ("float", 1.3)} if "s" in uses else {}
    head = ", ".join(f"{name}: {spec}" for name, (spec, _) in parameters.items())
    order = w.choose((0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 2 if len(w.lines) < 5 else 0))
    # A product's derivative loops over its axis, and an interpreted step takes milliseconds.
    stepwise = w.long and longest < max(LONG) and any(use.endswith("prod") for use in uses)
    order = (
        max(order, int(w.wants_gradient and w.one_in(2)), int(w.masked and w.one_in(3)))
        if affordable >= 4 and not stepwise
        else 0
    )
    order = 0 if "while_loop" in uses else order  # it has no reverse gradient
    floats = [x for x in w.inputs if x.dtype.is_float]
    by_torch = int(order > 0 and w.one_in(3))
    # torch adds the parts of a second derivative in the argument's dtype, which must lose nothing.
    doubles = any("float64" in line for line in w.lines) or any(x.dtype.name == "float64" for x in floats)
    narrow = any(x.dtype.is_narrow or (doubles and x.dtype.name != "float64") for x in floats)
    if by_torch and len(w.lines) < 6 and not narrow and w.one_in(2):
        order = by_torch = 2
    # Attention need not pass on what is not finite at a masked position, and a transposed convolution may
    # multiply it by padding.
    masks = {"attention", "mT", "transpose2d"} & {use.rpartition("_")[2] for use in uses}
    special = not order and not masks and w.one_in(6)
    source = "\n".join([f"def program({head}):", *w.lines, ""])
    disable = {name for name in pipeline.optional_names() if w.one_in(3)} if w.one_in(5) else set()
    if vendor := bool(re.search("@|einsum|conv1d", source)) and w.one_in(2):
        disable |= {"fuse"} if w.one_in(3) else set()  # it takes only what has nothing fused into it
    return Case(
        source,
        {name: argument for name, (_, argument) in parameters.items()},
        tuple(x.dtype.name for x in results),
        w.below(8),
        special,
        order,
        tuple(x.text for x in w.inputs if not w.one_in(3)) if w.one_in(4) else (),
        tuple(sorted(disable)),
        w.below(4) and w.below(256) + 1,
        by_torch,
        tuple(x.text for x in floats[1:] if w.one_in(2)) if order and w.one_in(3) else (),
        not by_torch and not w.long and "call_torch" not in uses and w.one_in(24),
        vendor,
        tuple(x.text for x in w.inputs if x.ndim > 1 and not w.one_in(3)) if w.one_in(4) else (),
        tuple(x.text for x in w.inputs[1:] if not w.one_in(4)) if w.one_in(3) else (),
    )
