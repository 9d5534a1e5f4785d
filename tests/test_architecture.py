"""The architecture page shows what each stage really makes of its program."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import tdsl
from tdsl.ir import Hints
from tdsl.passes import pipeline
from tdsl.runtime import launcher

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")


def listings(energy, monkeypatch):
    graph = energy.trace(x := tdsl.float16[1000, 64])
    yield str(graph)
    yield str(pipeline.optimise(graph, Hints({})))

    (planned,) = energy.lower(x, target="cuda:90").kernels
    kernel, launch = planned.step.space.kernel, planned.launch
    members = (
        f"%{kernel.graph.nodes.index(node)} has the layout {at}" for node, at in kernel.layouts.items()
    )
    yield "\n".join([f"{kernel.family} over {kernel.extents}, whose inner axes are {kernel.inner}", *members])

    names = {value: f"v{n}" for n, value in enumerate(sorted(launch.values, key=lambda value: value.serial))}
    lines = [" ".join(f"{knob}={value}" for knob, value in planned.config.items())]
    for axis in (axis for axis in launch.axes if axis.extent != 1):
        role = "on the grid" if axis in launch.grid else "whole"
        lines.append(f"axis {axis.name}: {axis.extent} in tiles of {axis.tile}, {role}")
    for value, name in names.items():
        own = value.param[0] if isinstance(value.param, tuple) else getattr(value.param, "name", value.param)
        words = [*([] if own is None else [str(own)]), *(names[arg] for arg in value.args)]
        axes = ", ".join(axis.name for axis in value.axes)
        lines.append(f"{name}: {value.dtype}[{axes}] = {value.op}({', '.join(words)})")
    lines += (f"store({x.buffer.name}, {names[x.offset]}, {names[x.value]})" for x in launch.stores)
    yield "\n".join(lines)
    yield planned.source[planned.source.index("@triton.jit") :]

    texts = []
    monkeypatch.setattr(launcher, "compile", lambda *args: texts.append(args[0]) or compile(*args), False)
    energy(torch.ones(1000, 64, dtype=torch.float16))
    yield from texts


def printed(tmp_path, monkeypatch):
    (path := tmp_path / "energy.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    texts = listings(runpy.run_path(str(path))["energy"], monkeypatch)
    return [re.sub(r"\s+# .*", "", text).strip() for text in texts]


def test_the_listings_are_what_the_stages_give(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    assert re.findall(r"```text\n(.*?)\n```", PAGE, re.DOTALL) == printed(tmp_path, monkeypatch)


def test_the_page_names_every_pass_and_only_files_that_exist():
    package = Path(tdsl.__file__).parent
    assert [step.name for step in pipeline.PASSES if f"`{step.name}`" not in PAGE] == []
    files = re.findall(r"`(?:tdsl/)?((?!tests/)[\w/]+\.(?:py|h))`", PAGE)
    assert len(files) > 30 and [name for name in files if not any(package.rglob(name))] == []
