"""What a primitive is, and the tables in which the stages keep their rules for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tdsl.ir.errors import CompileError

R = TypeVar("R")
#: Takes a node and its arguments, and so fixes the arity. Gives pairs that must be equal.
TypeRule = Callable[..., Iterable[tuple[Any, Any]]]


@dataclass(frozen=True, eq=False)
class Primitive:
    name: str
    type_rule: TypeRule
    #: Takes the node, with every size a number, and an array for each argument.
    meaning: Any = None
    #: With several results: the shape and dtype of one, from the node and its index.
    result: Any = None
    pointwise: bool = False  # each element comes from the same place in its arguments
    moves: bool = False  # each element is one of its first argument's (of any, in a concat), or a fill
    view: bool = False  # …whose place depends on no data
    inline: bool = False  # one element is cheap by itself, so it is computed wherever it is read
    along: bool = False  # it works along its "axis" or "axes", and treats the others alike
    contraction: bool = False  # it sums over the last axes of its first argument, against its second
    effect: bool = False
    marker: bool = False  # a mandatory pass replaces it, so that no back end meets it
    library: bool = False  # a routine of torch's computes it, between kernels


PRIMITIVES: dict[str, Primitive] = {}


def primitive(name: str, type_rule: TypeRule, **traits: Any) -> Callable[[Any], Primitive]:
    """Makes a primitive of the NumPy meaning that it decorates."""

    def define(meaning: Any) -> Primitive:
        PRIMITIVES[name] = Primitive(name, type_rule, meaning, **traits)
        return PRIMITIVES[name]

    return define


class Rules(Generic[R]):
    """One stage's rule for each primitive that `needs` one. A rule for a trait serves all that have it."""

    tables: ClassVar[list[Rules[Any]]] = []

    def __init__(self, name: str, needs: Callable[[Primitive], bool]) -> None:
        self.name, self.needs = name, needs
        self.named: dict[str, R] = {}
        self.by_trait: dict[str, R] = {}
        self.tables.append(self)

    def __call__(self, *names: str, trait: str = "") -> Callable[[R], R]:
        def register(rule: R) -> R:
            self.named.update({PRIMITIVES[name].name: rule for name in names})
            self.by_trait.update({trait: rule} if trait else {})
            return rule

        return register

    def __getitem__(self, primitive: Primitive) -> R:
        if primitive.name in self.named:
            return self.named[primitive.name]
        for trait, rule in self.by_trait.items():
            if getattr(primitive, trait):
                return rule
        raise CompileError._here(f"the primitive {primitive.name!r} has no {self.name} rule")
