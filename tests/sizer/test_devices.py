import pytest

from jaxkv import JaxkvError, cache_size, device_fit
from jaxkv.sizer.devices import DEVICES, find_device


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("TPU v5 lite", "v5e"),
        ("v5e-1", "v5e"),
        ("Tesla T4", "t4"),
        ("A100", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "g4"),
        *((device.name, key) for key, device in DEVICES.items()),
    ],
)
def test_find_device_accepts_vendor_names(name, key):
    assert find_device(name) is DEVICES[key]


def test_llama_8b_fits_v5e():
    """16.06 GB of weights exceed 16 GB, but not the chip's 15.75 GiB."""
    assert device_fit("llama-3.1-8b", "v5e", context=4096).fits


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_gpu_fit_uses_jax_memory_fraction(monkeypatch, variable):
    """Llama 2 7B's 13.5 GB of weights are between 75% and 95% of a T4's 15.6 GB."""
    size = cache_size("llama-2-7b", context=512, device="t4")
    assert (size.fit.fits, size.fit.largest_batch) == (False, 0)
    assert "13.7 GB of 11.7 GB" in str(size) and "75% of the GPU's 15.6 GB" in str(size)
    monkeypatch.setenv(variable, ".95")
    fit = device_fit("llama-2-7b", "t4", context=512)
    assert (fit.fits, fit.largest_batch) == (True, (0.95 * 15_637_086_208 - 13_476_831_232) // 2**28)
    monkeypatch.setenv(variable, "95%")
    with pytest.raises(JaxkvError, match=f"{variable} must be a positive number"):
        device_fit("llama-2-7b", "t4")
