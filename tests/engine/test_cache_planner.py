import pytest

from jaxkv import JaxkvError, cache_layout
from jaxkv.config.load_options import LoadOptions
from jaxkv.engine import cache_planner
from jaxkv.sizer.devices import Device
from tests.helpers import create_tiny_config

# A token's keys are 64 channels of float32, which a TPU pads to 128. A page is then 2 x 16 x 512 bytes.
CONFIG = create_tiny_config(num_layers=1, num_kv_heads=1, head_dim=64, max_context=1024)


def plan_pages(monkeypatch, platform, **options):
    monkeypatch.setattr(
        cache_planner, "get_local_device", lambda: Device("fake", 2_000_000, platform=platform)
    )
    options = LoadOptions(page_size=16, **options)
    return cache_planner.plan_cache(
        lambda *shape: cache_layout(CONFIG, *shape), [1024] * 8, options, 1024, 0, 1024
    ).pages


@pytest.mark.parametrize(("platform", "page_bytes"), [("gpu", 8192), ("tpu", 16384)])
def test_the_pool_is_sized_by_the_bytes_that_the_device_takes(monkeypatch, platform, page_bytes):
    assert plan_pages(monkeypatch, platform) == (1_700_000 - 8 * 4 - 8 * 64 * 4) // page_bytes


def test_a_pool_that_fits_only_without_padding_is_rejected_on_a_tpu(monkeypatch):
    assert plan_pages(monkeypatch, "gpu", pages=200) == 200
    with pytest.raises(JaxkvError, match=r"200 pages and the weights take 3\.28 MB"):
        plan_pages(monkeypatch, "tpu", pages=200)
