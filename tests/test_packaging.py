"""What a stranger installs, from a wheel or from git, does the main job away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

#: Read from standard input, as in a REPL, so that the function has no source file.
JOB = """
import torch, tdsl

B, D = tdsl.dims("B D")

@tdsl.jit
def rms_norm(x: tdsl.float16[B, D], w: tdsl.float16[D]):
    return x * tdsl.rsqrt(tdsl.mean(x * x, axis=-1, keepdims=True) + 1e-6) * w

x, w = torch.linspace(-2, 2, 8 * 96).reshape(8, 96).half(), torch.full((96,), 0.5).half()
torch.testing.assert_close(rms_norm(x, w), torch.rms_norm(x.float(), (96,), w.float(), 1e-6).half())
assert rms_norm.cache_info().compiles > 0
plan = rms_norm.lower(x, w, target="cuda:90")
assert "@triton.jit" in str(plan)
"""
BY_NAME = """
import sys, torch

assert "tdsl" not in sys.modules
model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()), torch.randn(3, 4)
torch.testing.assert_close(torch.compile(model, backend="tdsl")(x), model(x))
assert "tdsl.runtime.cpu" in sys.modules
"""
WITH_TRITON = """
assert ".entry" in plan.compile()[0].asm
"""
WITHOUT_TRITON = """
tdsl.testing.check(rms_norm, examples=2, seed=0)
for needs_triton in plan.compile, lambda: tdsl.jit(lambda x: -x, backend="interpret")(x):
    try:
        needs_triton()
    except tdsl.Error as error:
        assert "pip install triton" in str(error), error
    else:
        raise AssertionError("no error without triton")
"""


def run(*command, **options):
    ran = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def pip(action, *arguments):
    """Builds with the installed setuptools, so that nothing is downloaded."""
    run(sys.executable, "-m", "pip", action, "--no-deps", "--no-index", "--no-build-isolation", *arguments)


@pytest.fixture
def source(tmp_path):
    """What a build reads. It is a copy, since building leaves files behind."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "tdsl", folder / "tdsl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, folder)
    return folder


def use(site, program, without=()):
    """Checks the installation in `site`, and runs `program` on it from an empty folder.

    Python sees only `site` and links to the other installed packages, less those named in `without`.
    """

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert files(site / "tdsl") == files(ROOT / "tdsl") >= {Path("py.typed"), Path("codegen/c/tdsl.h")}
    assert (site / "bin" / "tdsl").exists()
    # Under another name, Hypothesis would parse all of torch for its constants.
    home, others = site.parent / "elsewhere", site.parent / "site-packages"
    home.mkdir()
    others.mkdir()
    for folder in filter(Path.is_dir, map(Path, [path for path in sys.path if path.endswith("-packages")])):
        for package in folder.iterdir():
            if not package.name.startswith(("tdsl", *without)) and not (others / package.name).exists():
                (others / package.name).symlink_to(package)
    path = os.pathsep.join([str(site), str(others)])
    environment = {**os.environ, "PYTHONPATH": path, "TDSL_CACHE_DIR": str(home / "cache")}
    run(sys.executable, "-S", "-", input=program, cwd=home, env=environment)


@pytest.mark.long
def test_a_wheel_is_a_back_end_and_runs_a_function_and_compiles_for_a_gpu(source, tmp_path):
    pytest.importorskip("triton")
    pip("wheel", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("tdsl-*-py3-none-any.whl")
    pip("install", "--no-compile", "--target", tmp_path / "site", wheel)
    use(tmp_path / "site", BY_NAME + JOB + WITH_TRITON)


@pytest.mark.long
def test_an_install_from_git_works_without_triton(source, tmp_path):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], [*author, "commit", "-m", "Release"]:
        run("git", *command, cwd=source)
    pip("install", "--no-compile", "--target", tmp_path / "site", f"git+{source.as_uri()}")
    use(tmp_path / "site", JOB + WITHOUT_TRITON, without=["triton"])
