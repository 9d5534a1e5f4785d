"""`tdsl doctor`: what tdsl finds on this machine."""

from __future__ import annotations

import platform
from typing import Any

import torch

from tdsl.autotune.results import device_kind
from tdsl.cli import output
from tdsl.cli.output import Result
from tdsl.ir.errors import CompileError
from tdsl.runtime import choose, jobs, settings
from tdsl.runtime.cpu import find_compiler
from tdsl.runtime.triton import installed_version, triton_version


def _compiler() -> str | None:
    if (command := find_compiler()) is None:
        return None
    try:
        _, said = jobs.run([*command, "--version"], limit=10)
    except CompileError as error:
        said = str(error)
    return f"{' '.join(command)}: {said.partition(chr(10))[0]}"


def doctor() -> Result:
    """Show versions, devices, the C compiler, and each setting with where it came from."""
    now = settings.resolve()
    versions = {"python": platform.python_version(), "triton": triton_version()}
    versions |= {name: installed_version(name) for name in ("tdsl", "torch", "numpy", "sympy", "hypothesis")}
    devices: list[dict[str, Any]] = []
    for device in (torch.device("cpu"), *(torch.device("cuda", n) for n in range(torch.cuda.device_count()))):
        backend = choose.backend_for_device("auto", device)
        target = backend.target
        devices.append(
            {"device": device, "target": target.name, "units": target.units, "kind": device_kind(backend)}
        )
    values = {name: getattr(now, name) for name in now.sources} | {"disable": sorted(now.disable)}
    found = {name: {"value": value, "source": now.sources[name]} for name, value in values.items()}
    compiler = _compiler()
    shown: list[Any] = [
        ", ".join(f"{name} {version or 'is not installed'}" for name, version in versions.items()),
        f"C compiler: {compiler or 'none, so CPU calls run on NumPy. Install gcc or clang.'}",
        *([] if devices[1:] else ["No GPU: Triton kernels can be compiled and interpreted, but not run."]),
        "",
        output.table(["device", "target", "threads or SMs ", "tuned as"], (d.values() for d in devices)),
        "",
        output.table(["setting", "value", "from"], ((n, str(x), now.sources[n]) for n, x in values.items())),
    ]
    return Result({"versions": versions, "compiler": compiler, "devices": devices, "settings": found}, shown)
