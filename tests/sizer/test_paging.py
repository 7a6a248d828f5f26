import dataclasses

import jax
import pytest

import jaxkv
from jaxkv.errors import JaxkvError


def test_contiguous_and_paged_bytes_match_allocation():
    # 2 layers x 1 head x 4 channels x (K, V) x 2 bytes: 32 bytes per token.
    size = jaxkv.cache_size(layers=2, kv_heads=1, head_dim=4, lengths=[1, 17, "100"], page_size=16)
    paging = size.paging
    assert (paging.used_bytes, paging.pages) == (118 * 32, 1 + 2 + 7)
    assert paging.inline_wasted_bytes == (300 - 118) * 32 + 3 * 4
    assert paging.paged_wasted_bytes == (160 - 118) * 32 + 3 * 4 + 3 * 7 * 4
    cache = jaxkv.allocate(dataclasses.replace(size.layout, page_size=16, pages=10))
    assert paging.paged_bytes == sum(buffer.nbytes for buffer in jax.tree.leaves(cache))


def test_length_above_context_is_rejected():
    with pytest.raises(JaxkvError, match="length of 100 exceeds the context of 64"):
        jaxkv.cache_size("tiny-gqa", context=64, lengths=[100])


@pytest.mark.parametrize("length", [128, "128"])
def test_scalar_length_is_one_request(length):
    assert jaxkv.cache_size("tiny-gqa", lengths=length).paging.pages == 128 // 16
