"""Which kernels a device and a model can use."""

import pytest

import jaxkv
from jaxkv import JaxkvError, kernels
from jaxkv.runtime import devices
from jaxkv.runtime.backend import Backend
from tests.helpers import create_tiny_config, create_tiny_lm

CONFIG = create_tiny_config(head_dim=64, max_context=128, dtype="bfloat16")


@pytest.mark.parametrize(
    ("platform", "generation", "names"),
    [
        ("cpu", 0, ()),
        ("tpu", 0, ("pallas", "splash")),
        ("gpu", 7, ()),
        ("gpu", 8, ("cudnn_decode", "cudnn")),
        ("gpu", 9, ("mosaic", "cudnn_decode", "cudnn")),
    ],
)
def test_each_device_has_its_kernels(monkeypatch, platform, generation, names):
    monkeypatch.setattr(devices, "get_cuda_generation", lambda: generation)
    assert kernels.available(Backend(platform), CONFIG) == names
    assert kernels.available(Backend(platform), CONFIG.replace(head_dim=20)) == ()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pallas", "needs a TPU, and JAX is running on a CPU"),
        ("cudnn", "needs an NVIDIA GPU"),
        ("splas", "did you mean 'splash'"),
    ],
)
def test_a_kernel_for_another_device_is_rejected_before_weights_are_made(name, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.random_model("llama-3.1-8b", attention=name)


def test_training_rejects_cudnn_on_another_device(tmp_path):
    with pytest.raises(JaxkvError, match="needs an NVIDIA GPU"):
        jaxkv.train(out=tmp_path / "run", attention="cudnn")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("platform", "name", "changes", "message"),
    [
        ("tpu", "pallas", {"head_dim": 32}, "64 or 128, not 32"),
        ("tpu", "pallas", {"dtype": "float16"}, "not float16"),
        ("gpu", "cudnn", {"head_dim": 256}, "up to 128, not 256"),
        ("gpu", "cudnn", {"dtype": "float32"}, "not float32"),
        ("gpu", "cudnn", {"attention_softcap": 50}, "without attention_softcap"),
        ("gpu", "mosaic", {}, "a Hopper GPU"),
    ],
)
def test_a_model_that_could_never_use_a_kernel_is_rejected(monkeypatch, platform, name, changes, message):
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    monkeypatch.setattr(devices, "get_cuda_generation", lambda: devices.AMPERE)
    with pytest.raises(JaxkvError, match=message):
        create_tiny_lm(CONFIG.replace(**changes), attention=name)
