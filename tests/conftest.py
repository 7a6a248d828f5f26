import contextlib
import os
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # for the tests of meshes
_CACHE = tempfile.TemporaryDirectory()  # so that tests neither read nor fill the user's own
os.environ["JAXKV_CACHE"] = _CACHE.name
# The xdist workers inherit this variable, and so share their compiled programs.
_PROGRAMS = Path(os.environ.setdefault("JAXKV_TEST_PROGRAMS", f"{_CACHE.name}/compiled"))
_PROGRAMS.mkdir(exist_ok=True)
with contextlib.suppress(OSError):  # it is the directory itself, or the system has no symbolic links
    Path(_CACHE.name, "compiled").symlink_to(_PROGRAMS)


def pytest_configure(config):
    """The default tests compile thousands of tiny programs, which LLVM's optimizations make 3 times slower.

    XLA's own passes still run. Any other `-m` keeps all optimizations, as in CI's reference stage.
    """
    if config.option.markexpr in config.getini("addopts"):
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture
def caplog(caplog, monkeypatch):
    """The "jaxkv" logger does not propagate by default."""
    from jaxkv.reporting.logs import logger

    monkeypatch.setattr(logger, "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public texts (`data/`) and real configs (`hf-configs/`) that some tests read."""
    if "JAXKV_TEST_DATA" not in os.environ:
        pytest.skip("JAXKV_TEST_DATA is not set")
    return Path(os.environ["JAXKV_TEST_DATA"])
