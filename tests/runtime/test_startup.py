import subprocess
import sys

import jax
import pytest

from jaxkv import JaxkvError
from jaxkv.runtime.startup import start_runtime


def test_importing_and_sizing_never_import_jax():
    code = "import jaxkv, sys; jaxkv.cache_size('tiny-gqa', context=64); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("ABORTED: The TPU is already in use by process with pid 12.", "only one process can hold it"),
        ("TPU initialization failed: open(/dev/vfio/0): Device or resource busy", "only one process"),
        ("Unknown backend\n'npu'", "JAX could not start: Unknown backend 'npu'"),
    ],
)
def test_a_device_that_will_not_start_is_explained(monkeypatch, failure, message):
    def devices():
        raise RuntimeError(f"Unable to initialize backend: {failure}" if "TPU" in failure else failure)

    monkeypatch.setattr(jax, "devices", devices)
    start_runtime.cache_clear()
    with pytest.raises(JaxkvError, match=message):
        start_runtime()
