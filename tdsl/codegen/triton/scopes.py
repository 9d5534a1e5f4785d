"""The open loops of a kernel being printed, with their axes' variables and index arithmetic."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tdsl.codegen.geometry import slope
from tdsl.codegen.triton import expressions as ex
from tdsl.codegen.triton.expressions import ATOM, BITWISE, COMPARISON, PRODUCT, SUM, Axes, Expr
from tdsl.codegen.triton.names import Names, comment
from tdsl.ir import Location, Size, Sym, sizes
from tdsl.ir.tile import Axis, Barrier, Launch, Loop, Value, walk

_MOST_TERMS = 48  # Triton's compiler recurses on each term of a sum


def _short_sums(size: Sym) -> list[Size]:
    """They add up to `size`."""
    if len(size.terms) <= _MOST_TERMS:
        return [size]
    terms = [coefficient * sizes.product(atoms) for coefficient, atoms in size.terms]
    return [sizes.total(terms[start : start + _MOST_TERMS]) for start in range(0, len(terms), _MOST_TERMS)]


@dataclass(eq=False)
class Scope:
    """The kernel's body, or a loop's. A loop's lines join its parent's when it closes, so until then
    whatever the parent gains comes before the loop."""

    parent: Scope | None = None
    axis: Axis | None = None
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Expr] = field(default_factory=dict)
    commented: Location | None = None

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def home(self, axes: Container[Axis]) -> Scope:
        """The innermost open scope that loops over one of `axes`."""
        return next(scope for scope in self.outwards() if scope.parent is None or scope.axis in axes)

    def write(self, line: str, location: Location | None = None) -> None:
        if location is not None and location != self.commented:
            self.lines += ["", comment(location)] if self.lines else [comment(location)]
            self.commented = location
        self.lines.append(line)

    def assign(self, name: str, x: Expr, location: Location | None = None) -> Expr:
        self.write(f"{name} = {x}", location)
        return replace(x, text=name, binding=ATOM)


class Indexer:
    """Prints everything about a launch that depends only on sizes and positions."""

    def __init__(self, launch: Launch, names: Names, symbols: Mapping[Sym, str]) -> None:
        self.launch, self.names, self.symbols = launch, names, symbols
        self.stems = {axis: names.fresh(axis.name) for axis in launch.axes}
        self.blocks = {a: names.fresh(f"BLOCK_{a.name.upper()}") for a in launch.axes if a.tile > 1}
        self.owners = {symbol: axis for axis in launch.axes for symbol in (axis.start, axis.index)}
        loops = [item for item in walk(launch.body) if isinstance(item, Loop)]
        self.looped = {loop.axis for loop in loops}
        #: Triton pipelines only the loads of a dot, unless it is asked.
        self.loads_may_run_ahead = len(loops) == 1 and not any(
            isinstance(item, Barrier) or (isinstance(item, Value) and item.op == "dot")
            for item in walk(launch.body)
        )
        #: For each tiled axis that a loop of dots runs along: the position within the tile.
        self.lanes = {
            axis: sizes.symbol(f"{axis.name} lane", 0, axis.tile - 1, "index")
            for axis in self.looped
            if axis.tile > 1 and any(value.op == "dot" and axis in value.param for value in launch.values)
        }
        self.owners |= {lane: axis for axis, lane in self.lanes.items()}
        self.widening = ".to(tl.int64)" if launch.wide else ""
        self.variables: dict[tuple[Axis, str], str] = {}
        pending = [self.by_tiles(value.param[0]) for value in launch.values if value.op in ("index", "test")]
        pending += (bound for loop in loops for bound in (loop.lo, loop.hi))
        self.uses: Counter[Sym] = Counter()
        while pending:
            for atom in sizes.atoms(pending.pop()):
                self.uses[atom] += 1
                pending += atom.operands if self.uses[atom] == 1 else ()

    def shape(self, axes: Axes) -> str:
        return f"({', '.join(self.blocks[axis] for axis in axes)}{',' * (len(axes) == 1)})"

    def constants(self, code: str) -> list[str]:
        used = set(re.findall(r"\bBLOCK_\w+", code))
        return [f"{name}: tl.constexpr = {axis.tile}" for axis, name in self.blocks.items() if name in used]

    def _variable(self, axis: Axis, suffix: str, scope: Scope) -> str:
        """Loops that follow one another share names. Triton would make a carry of one that is shadowed."""
        stem = self.stems[axis] + suffix
        if axis in self.looped and (
            scope.parent is None
            or axis in self.launch.grid
            or any(outer.axis is axis for outer in scope.parent.outwards())
        ):
            return self.names.fresh(stem)
        if (axis, suffix) not in self.variables:
            self.variables[axis, suffix] = self.names.fresh(stem) if suffix else stem
        return self.variables[axis, suffix]

    def enter_grid(self, scope: Scope, program: Expr | None = None) -> None:
        """Gives each grid axis its tile, from the program's number."""
        axes = [axis for axis in self.launch.grid if axis.tiles != 1]
        if not axes:
            return
        program = program or Expr(f"tl.program_id(0){self.widening}")
        if len(axes) > 1:
            program = scope.assign(self.names.fresh("pid"), program)
        group = self.launch.options.get("group", 1) if axes[-2:] == list(self.launch.grid[-2:]) else 1
        grouped = group > 1 and len(axes) > 1
        counts = {axis: self._tile_count(axis, scope) for axis in axes[not (grouped and len(axes) == 2) :]}
        tiles = {}
        if grouped:
            *axes, row, column = axes
            both = ex.infix(counts[row], "*", counts[column], PRODUCT)
            inner = ex.infix(program, "%", both, PRODUCT) if axes else program
            tiles[row], tiles[column] = self._grouped(inner, counts[row], counts[column], group, scope)
            program = ex.infix(program, "//", both, PRODUCT)
        for axis in reversed(axes):
            if axis is axes[0]:
                tiles[axis] = program
            else:
                tiles[axis] = ex.infix(program, "%", counts[axis], PRODUCT)
                program = ex.infix(program, "//", counts[axis], PRODUCT)
        for axis in (axis for axis in self.launch.grid if axis in tiles):
            if axis.tile == 1:
                scope.known[axis.index] = scope.assign(self._variable(axis, "", scope), tiles[axis])
                continue
            start = ex.infix(tiles[axis], "*", Expr(self.blocks[axis]), PRODUCT)
            if axis.start in self.uses:
                start = scope.assign(self._variable(axis, "_start", scope), start)
            scope.known[axis.start] = start
            self.position(axis, scope)
            self.mask((axis,), scope)

    def _tile_count(self, axis: Axis, scope: Scope) -> Expr:
        if axis.tile == 1 or isinstance(axis.extent, int):
            return self.size(axis.tiles, scope)
        count = ex.call("tl.cdiv", self.size(axis.extent, scope), Expr(self.blocks[axis]))
        return scope.assign(self.names.fresh(f"{axis.name}_tiles"), count)

    def _grouped(self, pid: Expr, rows: Expr, columns: Expr, group: int, scope: Scope) -> tuple[Expr, Expr]:
        size, first, height, rest = map(self.names.fresh, ("GROUP", "first", "height", "in_group"))
        span = f"({size} * {columns.bound(ATOM)})"
        scope.lines += [
            "# Neighbouring programs work on a group of rows, which share their loads in the L2 cache.",
            f"{size}: tl.constexpr = {group}",
            f"{first} = {pid} // {span} * {size}",
            f"{height} = tl.minimum({rows} - {first}, {size})",
            f"{rest} = {pid} % {span}",
        ]
        return Expr(f"{first} + {rest} % {height}", binding=SUM), Expr(f"{rest} // {height}", binding=PRODUCT)

    def enter_loop(self, loop: Loop, parent: Scope, gathered: Mapping[Sym, Expr]) -> tuple[str, Scope]:
        """The `for` line, and the scope of its body."""
        axis, scope = loop.axis, Scope(parent, loop.axis)
        counter = self._variable(axis, "_start" if axis.tile > 1 else "", scope)
        scope.known[axis.start] = Expr(counter)
        lo, hi = (self.size(bound, parent, gathered).text for bound in (loop.lo, loop.hi))
        if loop.is_single:
            return f"{counter} = {lo}", scope
        hi += " + tl.program_id(1)" if self._must_stay(loop) else ""  # which is always 0
        bounds = [f"tl.cast({lo}, tl.int64)" if self.launch.wide else lo, hi]
        bounds += [self.blocks[axis]] if axis.tile > 1 else []
        stages = self.launch.options.get("stages", 1) if self.loads_may_run_ahead else 1
        bounds += [f"num_stages={stages}"] if stages > 1 else []
        return f"for {counter} in {'tl.range' if stages > 1 else 'range'}({', '.join(bounds)}):", scope

    def _must_stay(self, loop: Loop) -> bool:
        """Whether the compilers must not see how many turns a loop of dots has.

        They would write dozens out, which only fills the instruction cache. And a leg of one turn would get
        shared memory of its own, beside the next leg's.
        """
        axis, length = loop.axis, loop.hi - loop.lo
        has_legs = any(other is not axis and other.order == axis.order for other in self.lanes)
        return axis in self.lanes and (has_legs or (isinstance(length, int) and 4 < length / axis.tile < 64))

    def position(self, axis: Axis, scope: Scope) -> Expr:
        """The indices of the axis's current tile."""
        scope = scope.home((axis,))
        if axis.index not in scope.known:
            if axis.tile == 1:
                return Expr("0")
            start = scope.known.get(axis.start)
            if start is None:
                scope.known[axis.index] = Expr(self._whole(axis, scope).text, (axis,))
            else:
                text = f"{start} + tl.arange(0, {self.blocks[axis]}){self.widening}"
                scope.known[axis.index] = scope.assign(self._variable(axis, "", scope), Expr(text, (axis,)))
        return scope.known[axis.index]

    def _whole(self, axis: Axis, scope: Scope) -> Expr:
        """The positions within a tile. Axes that are alike share them."""
        if (key := (axis.tile, axis.extent)) not in scope.known:
            name = (
                self.names.fresh(f"{axis.name}_lane")
                if axis in self.lanes
                else self._variable(axis, "", scope)
            )
            scope.known[key] = scope.assign(name, Expr(f"tl.arange(0, {self.blocks[axis]}){self.widening}"))
        return scope.known[key]

    def mask(self, axes: Axes, scope: Scope, *also: Expr) -> Expr | None:
        """Where all of `axes` are inside their extents and `also` hold; None for everywhere."""
        parts = []
        for axis in axes:
            if axis.tile > 1 and axis.has_tail:
                home = scope.home((axis,))
                if axis not in home.known:
                    inside = ex.infix(
                        self.position(axis, home), "<", self.size(axis.extent, home), COMPARISON
                    )
                    if inside.text not in home.known:
                        home.known[inside.text] = home.assign(self._variable(axis, "_mask", home), inside)
                    home.known[axis] = Expr(home.known[inside.text].text, (axis,))
                parts.append(home.known[axis])
        parts += also
        if len(parts) < 2:
            return parts[0] if parts else None
        spanned = ex.union(*(part.axes for part in parts))
        return Expr(" & ".join(part.over(spanned).bound(ATOM) for part in parts), spanned, BITWISE)

    def by_tiles(self, size: Size) -> Size:
        """`size`, with the divisions that come out alike all over a tile made once, of its start."""
        whole: dict[Sym, Size] = {}
        for atom in (
            x for part in sizes.parts(size) for x in sizes.atoms(part) if x.kind in ("floordiv", "mod")
        ):
            position, divisor = atom.operands
            for axis in self.lanes:
                if position == axis.index and sizes.exact_quotient(divisor, axis.tile) is not None:
                    within = axis.start % divisor + axis.index - axis.start
                    whole[atom] = within if atom.kind == "mod" else axis.start // divisor
        return sizes.substitute(size, whole) if whole else size

    def offset(self, size: Size, scope: Scope, gathered: Mapping[Sym, Expr], clamps: bool) -> Expr:
        """In a loop of dots, as a tile that stays and a scalar that moves. LLVM would move each address.

        If it `clamps`, rows past the end read the last one, and so need no mask.
        """
        axis = scope.axis
        step = slope(size, axis.index) if axis in self.lanes else None
        if axis is None or step is None or step == 0:
            return self.size(size, scope, gathered)
        size = sizes.substitute(size, {axis.index: axis.start + self.lanes[axis]})
        spans = (
            {s for s, x in gathered.items() if x.axes} | {a.index for a in self.blocks} | {self.lanes[axis]}
        )
        moving = sizes.total(
            c * sizes.product(xs) for c, xs in sizes.terms(size) if not sizes.symbols(*xs) & spans
        )
        shift = self.size(moving, scope, gathered)
        along = sizes.symbols(*(x for c, xs in sizes.terms(size) if abs(c) == 1 for x in xs if len(xs) == 1))
        rows = [
            a
            for a in self.launch.grid
            if clamps and a.has_tail and a.index in spans & sizes.symbols(size) - along
        ]
        last = {a.index: sizes.symbol(f"{a.name} clamped", 0, a.extent - 1, "index") for a in rows}
        clamped = {last[a.index]: self._clamped(a, scope.home(())) for a in rows}
        x = self.size(sizes.substitute(size - moving, last), scope, {**gathered, **clamped})
        return replace(x, shift=shift.bound(PRODUCT), clamped=frozenset(rows))

    def _clamped(self, axis: Axis, scope: Scope) -> Expr:
        if (key := (axis, "clamped")) not in scope.known:
            x = ex.call("tl.minimum", self.position(axis, scope), self.size(axis.extent - 1, scope))
            scope.known[key] = scope.assign(self.names.fresh(f"{axis.name}_clamped"), x)
        return scope.known[key]

    def size(self, size: Size, scope: Scope, gathered: Mapping[Sym, Expr] | None = None) -> Expr:
        """`gathered` gives the symbols that stand for loaded integers."""
        if isinstance(size, int):
            return Expr(str(size), number=size)
        parts = {atom: self._atom(atom, scope, gathered or {}) for atom in sizes.atoms(size)}
        if size in parts:
            return parts[size]
        axes = ex.union(*(part.axes for part in parts.values()))
        texts = [sizes.render(x, lambda atom: parts[atom].over(axes).bound(ATOM)) for x in _short_sums(size)]
        text = texts[0] if len(texts) == 1 else " + ".join(f"({one})" for one in texts)
        return Expr(text, axes, SUM if len(size.terms) > 1 else PRODUCT)

    def _atom(self, atom: Sym, scope: Scope, gathered: Mapping[Sym, Expr]) -> Expr:
        if atom in gathered:
            return gathered[atom]
        if atom in self.owners:
            axis = self.owners[atom]
            if atom == axis.index:
                return self.position(axis, scope)
            if atom == self.lanes.get(axis):
                return Expr(self._whole(axis, scope.home(())).text, (axis,))
            return scope.home((axis,)).known.get(atom, Expr("0"))
        if atom.kind == "symbol":
            return Expr(self.symbols[atom])
        shared = self.uses[atom] > 1 and not atom.symbols & gathered.keys()
        if shared:
            scope = scope.home([self.owners[symbol] for symbol in atom.symbols if symbol in self.owners])
            if atom in scope.known:
                return scope.known[atom]
        a, b = (self.size(operand, scope, gathered) for operand in atom.operands)
        if atom.kind in ("min", "max"):
            result = ex.call(f"tl.{atom.kind}imum", a, b)
        else:
            if not sizes.at_most(1, atom.operands[1]):
                b = ex.call("tl.maximum", b, Expr("1"))
            if sizes.nonnegative(atom.operands[0]):
                result = ex.infix(a, "//" if atom.kind == "floordiv" else "%", b, PRODUCT)
            else:
                result = ex.call("div_down" if atom.kind == "floordiv" else "mod_down", a, b)
        if shared:
            stem = a.text if a.text.isidentifier() else "index"
            name = self.names.fresh(f"{stem}_{atom.kind.removeprefix('floor')}")
            result = scope.known[atom] = scope.assign(name, result)
        return result

    def test(self, size: Size, scope: Scope, gathered: Mapping[Sym, Expr]) -> Expr:
        """`size >= 0`, with the fastest axis on the left: only then does Triton vectorise under it."""
        if isinstance(size, int):
            return Expr(f"tl.full((), {size >= 0}, tl.int1)")

        def speed(atoms: tuple[Sym, ...]) -> float:
            moving = sizes.symbols(*atoms)
            orders = [self.owners[s].order for s in moving if s in self.owners]
            return 1e9 if moving & gathered.keys() else max(orders, default=-1e9 - (not atoms))

        rising = max(size.terms, key=lambda term: speed(term[1]))[0] > 0
        left = sizes.total(abs(c) * sizes.product(xs) for c, xs in size.terms if xs and (c > 0) == rising)
        right = left - size if rising else size + left + 1
        a, b = (self.size(side, scope, gathered) for side in (left, right))
        return ex.infix(a, ">=" if rising else "<", b, COMPARISON)
