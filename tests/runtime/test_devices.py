import types

import jax
import pytest

import jaxkv
from jaxkv.runtime.devices import get_native_dtype
from jaxkv.training.job import prepare_job
from tests.helpers import create_tiny_config


def mock_device(monkeypatch, platform, **attributes):
    device = types.SimpleNamespace(platform=platform, device_kind="fake", memory_stats=dict, **attributes)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ("6.0", "float16"),
        ("7.5", "float16"),
        ("8.0", "bfloat16"),
        ("12.0", "bfloat16"),
        ("gfx90a", "bfloat16"),
    ],
)
def test_only_gpus_before_ampere_replace_bfloat16(monkeypatch, capability, expected):
    mock_device(monkeypatch, "gpu", compute_capability=capability)
    assert get_native_dtype("bfloat16") == expected
    assert get_native_dtype("float32") == "float32"


def test_a_tpu_keeps_bfloat16(monkeypatch):
    mock_device(monkeypatch, "tpu")
    assert get_native_dtype("bfloat16") == "bfloat16"


def test_a_t4_loads_float16_by_default(monkeypatch):
    mock_device(monkeypatch, "gpu", compute_capability="7.5")
    config = create_tiny_config(dtype="bfloat16")
    assert jaxkv.random_model(config).variables["params"]["embedding"].dtype == "float16"
    assert jaxkv.random_model(config, dtype="bfloat16").config.dtype == "bfloat16"


@pytest.mark.parametrize(("capability", "precision"), [("7.5", "float32"), ("8.0", "bfloat16")])
def test_a_bfloat16_model_trains_in_the_gpus_native_dtype(monkeypatch, capability, precision):
    mock_device(monkeypatch, "gpu", compute_capability=capability)
    assert prepare_job("tiny-gqa", dtype="bfloat16").train.precision == precision


@pytest.mark.parametrize(
    ("platform", "capability", "precision"),
    [("cpu", "", "float32"), ("gpu", "7.5", "float32"), ("gpu", "8.0", "bfloat16"), ("tpu", "", "bfloat16")],
)
def test_a_float32_model_trains_in_bfloat16_on_accelerators_that_have_it(
    monkeypatch, platform, capability, precision
):
    mock_device(monkeypatch, platform, compute_capability=capability)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    job = prepare_job("tiny-gqa")
    assert (job.train.precision, job.config.dtype) == (precision, "float32")
    assert prepare_job("tiny-gqa", precision="float32").train.precision == "float32"
