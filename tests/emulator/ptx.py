"""Reads the text of a PTX module."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from emulator.errors import Unsupported

_SCALARS = {
    **{f"{letter}{8 * n}": f"{kind}{n}" for letter, kind in ("bu", "uu", "si") for n in (1, 2, 4, 8)},
    **{"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8", "pred": "?"},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
#: A packed pair has the dtype of its elements, and so is read as twice as many lanes.
DTYPES = {name + pair: np.dtype(kind) for name, kind in _SCALARS.items() for pair in ("", "x2")}
WIDTHS = {name: dtype.itemsize * (2 if name.endswith("x2") else 1) for name, dtype in DTYPES.items()}
SPECIAL = re.compile(r"%(n?tid|n?ctaid)\.[xyz]|%laneid")

_FUNCTION = re.compile(
    r"\.(entry|func)\s+(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)([^{;]*)\{(.*?)\$L__func_end", re.S
)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+)(.*)")
_OPERAND = re.compile(r"\{.*?\}|\(.*?\)|[^,]+")


@dataclass(frozen=True, slots=True)
class Register:
    name: str
    dtype: np.dtype


@dataclass(frozen=True, slots=True)
class Address:
    base: Any
    offset: int


@dataclass(slots=True)
class Instruction:
    """An operand is a Register, an Address, a number (a float's bits), a name, or a tuple of these."""

    opcode: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    operands: tuple[Any, ...]
    guard: Register | None
    negated: bool
    #: In the Triton source.
    line: int
    text: str


@dataclass(frozen=True)
class Parameter:
    name: str
    size: int
    is_pointer: bool


@dataclass
class Function:
    parameters: list[Parameter]
    results: list[Parameter]
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    #: For the label of each jump table, the labels in it.
    targets: dict[str, list[str]] = field(default_factory=dict)


def _parameters(text: str) -> list[Parameter]:
    found = re.findall(r"\.param[^,]*?\.([busf]\d+)\b([^,]*?)([\w$]+)(?:\[(\d+)\])?\s*(?:,|$)", text.strip())
    return [Parameter(name, WIDTHS[kind] * int(n or 1), ".ptr" in more) for kind, more, name, n in found]


@cache
def _decoded(name: str) -> tuple[str, frozenset[str], tuple[str, ...]]:
    opcode, *words = name.replace("::cta", "").split(".")
    return opcode, frozenset(words).difference(DTYPES), tuple(word for word in words if word in DTYPES)


def pointer(number: int, address: int) -> int:
    """`address` as kernels see it. Its top bits keep the number of the buffer that it was derived from."""
    return (number + 1 << 48) + address


class Module:
    """One entry, with the functions that it calls. Its constant `tables` are a launch's first buffers."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text.split(".section")[0])
        self._symbols = dict.fromkeys(re.findall(r"\.extern \.shared .* (\S+)\[\];", text), 0)
        self.tables: list[np.ndarray] = []
        for name, size, values in re.findall(r"^\.global .*\.b8 (\S+)\[(\d+)\] = \{(.*)\};", text, re.M):
            table = np.pad(np.array(values.split(","), np.uint8), (0, int(size)))[: int(size)]
            self._symbols[name] = pointer(len(self.tables), table.ctypes.data)
            self.tables.append(table)
        self.local_bytes = 0
        self.functions: dict[str, Function] = {}
        for kind, results, name, parameters, directives, body in _FUNCTION.findall(text):
            self.functions[name] = Function(_parameters(parameters), _parameters(results))
            self._parse(body, self.functions[name])
            if kind == "entry":
                self.name, self.entry = name, self.functions[name]
                self.threads = int(re.findall(r"\.reqntid (\d+)", directives)[0])

    def _parse(self, body: str, function: Function) -> None:
        self._declared: dict[str, np.dtype] = {}
        self._known: dict[str, Any] = {}
        line = 0
        for statement in re.sub(r"(\.loc\s.*|\$[\w$]+:)", r"\1;", body).split(";"):
            statement = " ".join(statement.lstrip("{} \t\n").split())
            if statement.endswith(":"):
                function.labels[statement[:-1]] = len(function.code)
            elif not statement.startswith("."):
                function.code += [self._instruction(statement, line)] if statement else []
            elif found := re.match(r"\.loc (\d+) (\d+)", statement):
                line = (found[1] == "1" and int(found[2])) or line
            elif found := re.match(r"\.reg ?\.(\w+) (.*)", statement):
                dtype = np.dtype(bool if found[1] == "pred" else f"u{WIDTHS[found[1]]}")
                for name in re.sub(r"<\d+>| ", "", found[2]).split(","):
                    self._declared[name] = dtype
                    self._known.pop(name, None)
            elif found := re.match(r"\.branchtargets (.*)", statement):
                function.targets[next(reversed(function.labels))] = found[1].replace(" ", "").split(",")
            elif found := re.match(r"\.local .* (\S+)\[(\d+)\]", statement):
                self._symbols[found[1]] = self.local_bytes
                self.local_bytes += -(-int(found[2]) // 16) * 16
            elif not statement.startswith((".param", ".pragma")):
                raise Unsupported(f"the directive `{statement}`")

    def _instruction(self, text: str, line: int) -> Instruction:
        negated, guard, name, listed = _INSTRUCTION.match(text).groups()
        operands = self._operands(listed.replace(" ", ""))
        return Instruction(
            *_decoded(name), operands, guard and self._operand(guard), bool(negated), line, text
        )

    def _operands(self, listed: str) -> tuple[Any, ...]:
        return tuple(map(self._operand, _OPERAND.findall(listed)))

    def _operand(self, word: str) -> Any:
        if word in self._known:
            return self._known[word]
        if word[0] in "{(":
            return self._operands(word[1:-1])
        if "|" in word:  # the two results of a comparison of pairs
            return self._operands(word.replace("|", ","))
        if word[0] == "[":
            base, _, offset = word[1:-1].partition("+")
            return Address(self._operand(base), int(offset or "0", 0))
        if word[0] in "-0123456789":
            return int(word[2:], 16) if word[:2] in ("0f", "0d") else int(word.rstrip("U"), 0)
        dtype = np.dtype("u4") if SPECIAL.fullmatch(word) else self._declared.get(word)
        dtype = self._declared.get(word.rstrip("0123456789")) if dtype is None else dtype
        if dtype is not None:
            return self._known.setdefault(word, Register(word, dtype))
        if not re.fullmatch(r"[\w$]+", word):
            raise Unsupported(f"the operand {word}")
        return self._symbols.get(word, word)
