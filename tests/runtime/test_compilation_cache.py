import os
import subprocess
import sys

import pytest

TRUNCATE_AND_RECOMPILE = """
import os, pathlib, jax
from jaxkv.runtime.startup import start_runtime

def double(x):
    return 2 * x

start_runtime()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(double)(1)
(path,) = pathlib.Path(os.environ["JAXKV_CACHE"], "compiled").glob("jit_double-*")
os.truncate(path, 20)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for expected_hit_count in (0, 1):
    jax.clear_caches()
    assert int(jax.jit(double)(1)) == 2
    assert events.count("/jax/compilation_cache/cache_hits") == expected_hit_count
"""


@pytest.mark.slow
def test_truncated_compiled_program_is_replaced_without_a_warning(tmp_path):
    environment = os.environ | {"JAXKV_CACHE": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-W", "error::UserWarning", "-c", TRUNCATE_AND_RECOMPILE]
    subprocess.run(command, env=environment, check=True)
