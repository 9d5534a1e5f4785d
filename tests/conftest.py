"""Keeps the tests' caches out of the user's, and runs each kernel test on every back end."""

import os
import shutil
import tempfile

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where kernel tests run")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the environment
        for name in [name for name in os.environ if name.startswith("TDSL_")]:
            del os.environ[name]
        folder = os.environ.get("TEST_CACHE_DIR")  # name one to keep binaries between runs
        if folder is None:
            folder = tempfile.mkdtemp(prefix="tdsl-tests-")
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["TDSL_CACHE_DIR"] = os.path.join(folder, "binaries")
        os.environ["TDSL_TUNING_CACHE"] = os.path.join(folder, "tuning_cache")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")
        os.environ["TDSL_TUNE"] = "off"
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")
    # A pass that fails costs users only a warning. Here it fails the test.
    config.addinivalue_line("filterwarnings", "error::UserWarning")
    config.addinivalue_line("filterwarnings", "error::RuntimeWarning:tdsl")
    config.addinivalue_line("filterwarnings", "ignore:.* has been traced 4 times:UserWarning")


def pytest_generate_tests(metafunc):
    marks = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    chosen = any(
        "backend" in (names.replace(",", " ").split() if isinstance(names, str) else names) for names in marks
    )
    if "backend" in metafunc.fixturenames and not chosen:
        on_gpu = metafunc.config.getoption("--device") == "cuda"
        metafunc.parametrize("backend", ["triton"] if on_gpu else ["cpu", "interpret"])


@pytest.fixture
def device(request):
    """Where the tensors for `backend` belong."""
    return torch.device(request.config.getoption("--device"))
