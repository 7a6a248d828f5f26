import json

import numpy as np
import pytest

import jaxkv
from jaxkv.benchmarking import api as benchmark
from jaxkv.cli import main


@pytest.mark.slow
def test_bandwidth_share_counts_the_weights_and_the_filled_cache(capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "measure_memory_bandwidth", lambda: 10**9)
    main(["bench", "--model", "microgpt", "--batch", "2", "--context", "8", "--kv-dtype", "int8", "--json"])
    case = json.loads(capsys.readouterr().out)
    size = jaxkv.cache_size("microgpt", batch=2, context=8, kv_dtype="int8")
    assert case["device_bytes"] == case["sized_bytes"] == size.allocated_bytes
    step_bytes = case["bandwidth_share"] * 10**9 / (case["decode_speed"] / 2)
    # A step reads only a row of the untied embedding.
    assert step_bytes == pytest.approx(size.weight_bytes - 256 * 16 * 4 + size.allocated_bytes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 20}, "maximum length of 16"),
        ({"batch": [10**8]}, "batch must be between"),
        ({"context": np.array([2, 4])}, "context must be a list"),
    ],
)
def test_an_impossible_case_is_rejected(options, message):
    with pytest.raises(jaxkv.JaxkvError, match=message):
        jaxkv.bench("microgpt", **options)
