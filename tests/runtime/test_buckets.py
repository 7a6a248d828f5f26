import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv.runtime.buckets import get_bucket, get_fine_bucket, get_tight_bucket


@pytest.mark.parametrize(
    ("round_size", "max_ratio"), [(get_bucket, 2), (get_tight_bucket, 1.5), (get_fine_bucket, 1.25)]
)
@settings(derandomize=True, database=None)
@given(size=st.integers(1024, 2**24))
def test_a_bucket_holds_its_size_with_bounded_waste_and_is_its_own_bucket(round_size, max_ratio, size):
    assert size <= round_size(size, 256) == round_size(round_size(size, 256), 256) < size * max_ratio
