import os
from pathlib import Path

import pytest
import torch

import tdsl
from tdsl.runtime.settings import resolve


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty environment, and a working folder two levels under the returned pyproject.toml."""
    for name in [name for name in os.environ if name.startswith("TDSL_")]:
        monkeypatch.delenv(name)
    (tmp_path / "src" / "deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "src" / "deep")
    return tmp_path / "pyproject.toml"


def test_defaults_put_the_tuning_cache_beside_the_project_or_in_the_working_folder(project):
    settings = resolve()
    assert (settings.backend, settings.tune, settings.disable, settings.workspace_limit) == (
        "auto",
        "quick",
        set(),
        None,
    )
    assert settings.tuning_cache == Path.cwd() / "tuning_cache"
    project.write_text("[project]\nname = 'mine'\n")
    assert resolve().tuning_cache == project.parent / "tuning_cache"


def test_an_argument_beats_the_environment_which_beats_the_project(project, monkeypatch):
    project.write_text("[tool.tdsl]\ntune = 'full'\nbackend = 'cpu'\ncache_dir = 'bin'\ndisable = ['fuse']\n")
    monkeypatch.setenv("TDSL_TUNE", "off")
    monkeypatch.setenv("TDSL_BACKEND", "numpy")
    settings = resolve(backend="interpret", tune=None)
    assert (settings.backend, settings.tune, settings.disable) == ("interpret", "off", {"fuse"})
    assert settings.cache_dir == project.parent / "bin"
    assert [settings.sources[name] for name in ("backend", "tune", "disable")] == [
        "an argument",
        "TDSL_TUNE",
        str(project),
    ]


def test_only_frozen_beats_an_argument(project, monkeypatch):
    monkeypatch.setenv("TDSL_TUNE", "frozen")
    assert resolve(tune="full").tune == "frozen"


def test_a_byte_order_mark_and_crlf_change_nothing(project):
    project.write_bytes(b"\xef\xbb\xbf[tool.tdsl]\r\n\ttune = 'off'\r\n  workspace_limit = '256MiB'\r\n")
    assert (resolve().tune, resolve().workspace_limit) == ("off", 256 * 2**20)


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("1.5 GB", 1_500_000_000), ("2kib", 2048), ("none", None)]
)
def test_sizes_take_units(project, monkeypatch, text, size):
    monkeypatch.setenv("TDSL_WORKSPACE_LIMIT", text)
    assert resolve().workspace_limit == size


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("[tdsl]\ntune = 'off'", r"no table \[tdsl\].*under \[tool\.tdsl\]"),
        ("[tool.tdsl.cache]\ndir = 'x'", r"no table \[tool\.tdsl\.cache\].*cache_dir"),
        ("[tool.TDSL]\ntune = 'off'", r"no table \[tool\.TDSL\]"),
        ("[tool.tdsl]\ncache-dir = 'x'", r"Did you mean cache_dir\?"),
        ("[tool.tdsl]\ntune = 'quik'", r"Did you mean quick\?"),
        ("[tool.tdsl]\ntune = false", "tune cannot be False"),
        ("[tool.tdsl]\ndisable = 3", "names of passes"),
        ("[tool.tdsl]\nworkspace_limit = -1", "256MiB"),
        ("[tool]\ntdsl = 3", "must be a table"),
        ("[tool.tdsl\n", "cannot read"),
    ],
)
def test_a_mistake_in_the_project_names_the_file_and_the_fix(project, text, pattern):
    project.write_text(text)
    with pytest.raises(tdsl.ConfigError, match=f"(?s){pattern}") as caught:
        tdsl.jit(lambda x: x)(torch.ones(1))
    assert str(project) in str(caught.value)


def test_an_unknown_variable_suggests_the_right_one(project, monkeypatch):
    monkeypatch.setenv("TDSL_CACHEDIR", "x")
    with pytest.raises(tdsl.ConfigError, match=r"Did you mean TDSL_CACHE_DIR\?"):
        resolve()


def test_a_bad_argument_is_refused_by_jit_itself():
    with pytest.raises(tdsl.ConfigError, match=r"Did you mean triton\?"):
        tdsl.jit(lambda x: x, backend="tritan")
    with pytest.raises(tdsl.ConfigError, match=r"Did you mean cache\?"):
        tdsl.jit(lambda cache: cache, donate="cach")
