"""Keeps the tests' caches out of the user's, and runs each kernel test on every back end."""

import gc
import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        choices=["real", "cuda:80", "cuda:90"],
        help="run only the tests that a GPU can, on a real one or on the emulator of this target",
    )
    parser.addoption("--shard", default="1/1", metavar="I/N", help="run every N-th test, from the I-th")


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
        os.environ["TDSL_TUNE"] = os.environ["TDSL_PROGRESS"] = "off"
    if config.getoption("--gpu") == "real" and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu real needs a GPU, and torch finds none")
    if config.getoption("--gpu") not in (None, "real"):
        from emulator.driver import libcuda

        libcuda()  # before torch can load a real one
    from tdsl.passes import pipeline

    pipeline.verifying = True
    config.addinivalue_line("markers", "slow: runs only under --gpu")
    config.addinivalue_line("markers", "long: left to `make test-long`, to keep `make test` short")
    config.addinivalue_line("markers", "models: whole torch models, left to `make test-models`")
    config.addinivalue_line("markers", "sizes: compiles at real sizes, left to `make test-sizes`")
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
        metafunc.parametrize(
            "backend", ["triton"] if metafunc.config.getoption("--gpu") else ["cpu", "interpret"]
        )


def _on_triton(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton"


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if any(
            item.get_closest_marker(x) and x not in config.getoption("markexpr") for x in ("models", "sizes")
        ):
            return False
        if config.getoption("--gpu") is None:
            return not item.get_closest_marker("slow")
        needs = {"gpu"} if config.getoption("--gpu") == "real" else {"gpu", "emulate"}
        return _on_triton(item) or not needs.isdisjoint(item.fixturenames)

    first, step = map(int, config.getoption("--shard").split("/"))
    kept = dict.fromkeys([item for item in items if wanted(item)][first - 1 :: step])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.fixture
def emulate():
    """`emulated_gpu`, where this machine can have one."""
    pytest.importorskip("triton")
    from emulator import driver, emulated_gpu

    try:
        driver.libcuda()
    except driver.RealDriver:
        pytest.skip("the real libcuda is loaded; `make test-ptx` runs this")
    return emulated_gpu


@pytest.fixture
def gpu(request):
    """The GPU that --gpu names, or else an emulated H100: its target, its device, and its `torch.cuda`."""
    if (name := request.config.getoption("--gpu") or "cuda:90") == "real":
        target = "cuda:{}{}".format(*torch.cuda.get_device_capability())
        yield SimpleNamespace(target=target, device=torch.device("cuda"), cuda=torch.cuda, emulator=None)
    else:
        with request.getfixturevalue("emulate")(name) as emulator:
            yield SimpleNamespace(
                target=name, device=torch.device("cpu"), cuda=emulator.cuda, emulator=emulator
            )


@pytest.fixture(autouse=True)
def device(request):
    """Where the tensors for `backend` belong. For "triton" this also sets up the GPU."""
    return request.getfixturevalue("gpu").device if _on_triton(request.node) else torch.device("cpu")


@pytest.fixture
def own_primitives():
    """Forgets the primitives and rules that a test adds."""
    from tdsl.ir.rules import PRIMITIVES, Rules

    before = set(PRIMITIVES)
    yield
    for name in set(PRIMITIVES) - before:
        for table in (PRIMITIVES, *(rules.named for rules in Rules.tables)):
            table.pop(name, None)
