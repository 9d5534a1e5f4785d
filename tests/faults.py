"""Faults to seed into passes, schedules and printers. Each replaces some text in one function's source."""

import importlib
import inspect
import textwrap
from typing import NamedTuple


class Fault(NamedTuple):
    #: module:function or module:Class.method
    place: str
    old: str
    new: str
    #: The pass that bisect should name, or "kernel".
    culprit: str
    backend: str = "cpu"


def seed(fault, monkeypatch):
    """Swaps the function's code, so that every table and import that holds it gets the fault."""
    module, path = fault.place.split(":")
    function = importlib.import_module(module)
    for name in path.split("."):
        function = getattr(function, name)
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    assert fault.old in source, f"{fault.place} has changed: seed this fault in another way"
    source = source[source.index("def ") :].replace(fault.old, fault.new)
    scope = {}
    exec(f"from __future__ import annotations\n{source}", function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


_ROUNDED_SUM = """result = self._value("reduce", (x,), x.dtype, (kind, tiled), drops=tiled) if tiled else x
    rounds = kind == "sum" and x.dtype is dtypes.float32
    return self.convert(self.convert(result, dtypes.float16), x.dtype) if rounds else result"""

FAULTS = {
    "a dropped cast": Fault(
        "tdsl.passes.simplify:merge_converts",
        "x.dtype.kind == middle.kind and np.can_cast(x.dtype.numpy, middle.numpy)",
        "x.dtype.kind == middle.kind == 'float'",
        "simplify",
        "numpy",
    ),
    "0 - x taken for x": Fault(
        "tdsl.passes.simplify:drop_identities", '("div", "sub")', "()", "simplify", "numpy"
    ),
    "a subtraction fused as an addition": Fault(
        "tdsl.passes.simplify:form_fma", 'node.op == "add"', 'node.op in ("add", "sub")', "form_fma", "numpy"
    ),
    "arithmetic in 16 bits": Fault(
        "tdsl.passes.widen:_from_wide",
        "return _Forms(wide, prims.convert(wide, dtype), not dtype.is_narrow)",
        "return _from_narrow(prims.convert(wide, dtype))",
        "widen",
        "numpy",
    ),
    "a reversed scan run forwards": Fault(
        "tdsl.passes.hoist:_Scan.remainder", 'self.node["reverse"]', "False", "hoist_loops", "numpy"
    ),
    "attention without its dropout": Fault(
        "tdsl.passes.attention:_attend", "scale and viewed(scale)", "None", "recognise_attention", "numpy"
    ),
    "the wrong branch": Fault(
        "tdsl.passes.branches:flatten_conds", "predicate, a, b", "predicate, b, a", "flatten_conds", "numpy"
    ),
    "a wrong gradient rule": Fault(
        "tdsl.passes.gradient_rules:_sub",
        '[g, op("neg", g)]',
        '[op("neg", g), g]',
        "expand_gradients",
        "numpy",
    ),
    "accumulation in float16": Fault(
        "tdsl.codegen.builder:Builder.reduce",
        'return self._value("reduce", (x,), x.dtype, (kind, tiled), drops=tiled) if tiled else x',
        _ROUNDED_SUM,
        "kernel",
    ),
    "a split that loses the last tiles": Fault(
        "tdsl.codegen.routes:share", "chunk = sizes.ceildiv(", "chunk = sizes.floordiv(", "kernel"
    ),
    "a wrong stride": Fault(
        "tdsl.codegen.lower:Lowering._viewed",
        'index[node["axis"]] * node["step"]',
        'index[node["axis"]] * (1 if node["step"] == 2 else node["step"])',
        "kernel",
    ),
    "a lost tail mask in C": Fault(
        "tdsl.codegen.c.printer:CPrinter._totals", "live = nest.live(reduced)", "live = None", "kernel"
    ),
    "truncating division in C": Fault(
        "tdsl.codegen.c.syntax:operation",
        "can_overflow =",
        'text = f"({args[0]} / ({args[1]} | splat_{suffix(dtype)}(1)))" if op == "floordiv" else text\n'
        "    can_overflow =",
        "kernel",
    ),
    "a lost tail mask in Triton": Fault(
        "tdsl.codegen.triton.printer:BodyPrinter.masked",
        "if mask is not None:",
        "if False:",
        "kernel",
        "interpret",
    ),
    "TF32 operands in Triton": Fault(
        "tdsl.codegen.triton.printer:BodyPrinter.dot", "self.launch.tf32 and ", "", "kernel", "interpret"
    ),
    "truncating division in Triton": Fault(
        "tdsl.codegen.triton.expressions:_spell",
        'return call("div_down" if op == "floordiv" else "mod_down", a, b)',
        'return infix(a, "//" if op == "floordiv" else "%", b, PRODUCT)',
        "kernel",
        "interpret",
    ),
}

#: Those that only unusual data shows, so that the tests bring it rather than wait for the fuzzer.
RARE_FAULTS = {
    "a sum that drifts": Fault(
        "tdsl.codegen.cascade:Cascade.run", "stretch if drifting else math.inf", "math.inf", "kernel"
    ),
    "a sum that drifts within a tile": Fault(
        "tdsl.codegen.c.totals:Accumulator.__init__", 'drifts = kind == "sum"', "drifts = False", "kernel"
    ),
    "a peak that swallows attention's total": Fault(
        "tdsl.codegen.folds:Attention.statistics",
        'self.shift(peak), "log_total": self.build.op("log", total)',
        'self.build.op("add", self.shift(peak), self.build.op("log", total)), "log_total": self.number(0)',
        "kernel",
    ),
    "a gradient rule that adds the two": Fault(
        "tdsl.passes.gradient_rules:_attention_weights",
        "attention.args[1].dtype.is_narrow and _is_tame(scores)",
        "True",
        "expand_gradients",
        "numpy",
    ),
    "a root for a power, at the edges too": Fault(
        "tdsl.lang.elementwise:pow", "base if whole else", "base if True else", "tracing", "numpy"
    ),
    "a number that is not rounded for a stored half": Fault(
        "tdsl.lang.elementwise:_as_compared", "all(map(is_stored, beside))", "False", "tracing", "numpy"
    ),
    "padding that wins a tie": Fault(
        "tdsl.passes.gradient_rules:_first_max",
        "if eligible else",
        "if False else",
        "expand_gradients",
        "numpy",
    ),
}
