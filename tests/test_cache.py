import functools

import jax
import numpy as np
import pytest

from jaxkv import Decoder, allocate, cache_layout
from jaxkv.config.dtypes import BITS
from jaxkv.decode import prefill
from jaxkv.runtime.backend import Backend
from tests.helpers import create_random_tokens, create_random_variables, create_tiny_config

CONFIG = create_tiny_config(num_layers=1)


def count_bytes(cache):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(cache))


@pytest.mark.parametrize("kv_dtype", [*BITS, "int8/int4"])
def test_a_cache_has_the_size_of_its_layout(kv_dtype):
    layout = cache_layout(create_tiny_config(head_dim=64), 2, 16, kv_dtype)
    assert count_bytes(allocate(layout)) == layout.nbytes


@pytest.mark.parametrize(("kv_dtype", "fraction"), [("int8", 0.54), ("int4", 0.33)])
def test_quantization_reduces_the_allocated_bytes(kv_dtype, fraction):
    small, full = (
        count_bytes(allocate(cache_layout(create_tiny_config(head_dim=64), 2, 16, dtype)))
        for dtype in (kv_dtype, "bf16")
    )
    assert small <= fraction * full


def test_a_windowed_layer_allocates_only_its_window():
    cache = allocate(cache_layout(create_tiny_config(window=8, global_layers=[1]), 3, 64))
    assert [layer["keys"].shape for layer in cache.layers] == [(3, 2, 8, 8), (3, 2, 64, 8)]


@functools.cache
def get_jitted_prefill(platform):
    return jax.jit(
        functools.partial(prefill, Decoder(CONFIG, Backend(platform)), create_random_variables(CONFIG))
    )


def prefill_keys(platform, *counts):
    """The lengths and keys [kv_heads, slots, head_dim] of 16 slots, after chunks padded to 8 tokens."""
    cache = allocate(cache_layout(CONFIG, 1, 16), Backend(platform))
    text, start = np.int32(create_random_tokens(40)), 0
    for count in counts:
        cache = get_jitted_prefill(platform)(cache, text[None, start : start + 8], np.int32([count]))
        start += count
    return int(cache.lengths[0]), np.asarray(
        cache.get_layer(0).read_slots(0, 16, Backend(platform))["keys"][0]
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_padding_past_the_capacity_overwrites_nothing(platform):
    _, before = prefill_keys(platform, 8, 2)
    length, after = prefill_keys(platform, 8, 2, 3)
    assert length == 13
    np.testing.assert_array_equal(after[:, :10], before[:, :10])
    np.testing.assert_allclose(after[:, 10:13], prefill_keys(platform, 8, 8)[1][:, 10:13], atol=1e-5)
    assert not after[:, 13:].any()


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_tokens_past_the_capacity_are_dropped(platform):
    length, keys = prefill_keys(platform, 8, 5, 8, 8)
    assert length == 16
    np.testing.assert_allclose(keys, prefill_keys(platform, 8, 8)[1], atol=1e-5)


def test_tpu_buffers_end_in_merged_heads_and_scales_in_slots():
    (layer,) = allocate(cache_layout(CONFIG, 3, 16, "int8"), Backend("tpu")).layers
    assert (layer["keys"].shape, layer["key_scales"].shape) == ((3, 16, 2 * 8), (3, 2, 1, 16))
