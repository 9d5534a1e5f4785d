"""The fuzzer: a seeded slice of it, what it covers, and that it finds faults put in its way."""

import importlib
import operator
import runpy

import pytest
from differences import optimised
from faults import FAULTS, seed

import tdsl
from tdsl.ir import control
from tdsl.ir.rules import PRIMITIVES
from tdsl.testing import fuzz
from tdsl.testing.programs import cases
from tdsl.testing.search import search
from tdsl.testing.statements.elementwise import BINARY, UNARY

PROGRAMS = {"cpu": 120, "interpret": 24, "triton": 24}


@pytest.mark.long
def test_random_programs_give_what_numpy_gives(backend):
    outcome = fuzz.fuzz_here(PROGRAMS[backend], 0, backend)
    assert outcome.case is None, f"{outcome.failure}\n\n{fuzz.script(outcome.case, backend)}"
    assert outcome.passed == PROGRAMS[backend]
    assert outcome.unchecked < outcome.passed / 20  # by program, or one tall program would outweigh the rest


def operations(graph):
    inner = (operations(body) for node in graph.nodes for body in control.subgraphs(node))
    return {node.op for node in graph.nodes}.union(*inner)


def test_random_programs_use_every_primitive():
    missing, tried = {*PRIMITIVES} - {"custom_vjp"}, []

    missing.remove("saved")  # only the bridge to torch's autograd makes it
    for table in (UNARY, BINARY):  # too many to wait for each to be drawn
        for kind, texts in table.items():
            x = {"int": tdsl.int32, "bool": tdsl.bool}.get(kind, tdsl.float32)[3]
            formulas = eval(f"lambda a, b: [{', '.join(texts).format('a', 'b')}]", {"xp": tdsl})
            missing -= operations(tdsl.jit(formulas).trace(x, x))

    def note(case):
        function, args = fuzz.prepared(case, "numpy")
        graph = function.trace(*args)
        tried.append(case)
        missing.difference_update(operations(graph))
        if missing & {"fma", "mul_zero", "barrier", "attend", "attend_statistic", "grouped_sums", "least"}:
            missing.difference_update(operations(optimised(graph)))

    assert search(cases(), note, lambda: not missing or len(tried) > 2000, 0, 0) is None
    assert not missing


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTS)
def test_the_fuzzer_finds_a_seeded_fault_and_bisect_blames_it(name, monkeypatch):
    fault = FAULTS[name]
    with monkeypatch.context() as patch:
        seed(fault, patch)
        case = fuzz.fuzz_here(3000, 0, fault.backend, shrink_seconds=0, compiling=False).case
        assert case is not None
        function, args = fuzz.prepared(case, fault.backend, compiling=False)
        found = tdsl.testing.bisect(function, *args)
    assert fault.culprit == (found.culprit if found.kind == "pass" else found.kind)
    assert found.locations
    fuzz.run_case(case, fault.backend, compiling=False)  # so it was the fault that the fuzzer found


def test_a_failure_shrinks_to_a_line_or_two_and_a_script(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        seed(FAULTS["a wrong gradient rule"], patch)
        outcome = fuzz.fuzz_here(3000, 0, "numpy", shrink_seconds=1)
        (tmp_path / "case.py").write_text(fuzz.script(outcome.case, "numpy"))
        with pytest.raises(tdsl.NumericsError, match=r"the gradient of \w+ is wrong"):
            runpy.run_path(str(tmp_path / "case.py"))
    assert len(outcome.case.results) <= 1
    runpy.run_path(str(tmp_path / "case.py"))


def test_a_program_that_does_not_end_in_time_is_a_failure(monkeypatch):
    monkeypatch.setattr(fuzz, "_PATIENCE", 0)
    outcome = fuzz.fuzz(1000, 0, "numpy")
    assert outcome.case is not None and outcome.failure == "it had not ended after 0 s"


def test_a_fault_in_tracing_cannot_hide_behind_the_reference(monkeypatch):
    case = fuzz.Case(
        "def program(x: xp.float32[4]):\n    return x.__neg__(),\n",
        {"x": fuzz.Data("float32", (4,), "normal")},
    )
    fuzz.run_case(case, "numpy")
    monkeypatch.setattr(tdsl.Tensor, "__neg__", lambda x: operator.mul(x, 1))
    with pytest.raises(tdsl.NumericsError, match="4 of 4 elements"):
        fuzz.run_case(case, "numpy")


def test_a_seed_names_the_same_programs_whatever_numbers_are_in_the_source(monkeypatch, tmp_path):
    def programs():
        found = []
        search(cases(), found.append, lambda: len(found) >= 60, 3, 0)
        return found

    before = programs()
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {list(range(300))}\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_numbers")
    assert programs() == before
