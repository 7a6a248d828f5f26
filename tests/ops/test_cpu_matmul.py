import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv import LM, allocate, cache_layout
from jaxkv.decode import step
from jaxkv.ops import cpu_streaming, matmul
from jaxkv.runtime.backend import Backend
from tests.helpers import STREAMING_BACKEND, create_random_variables, create_tiny_config


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    heads=st.sampled_from([(), (2, 3)]),
    row_count=st.integers(1, 11),
    block_count=st.integers(1, 5),
    column_count=st.integers(1, 40),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "int8"]),
)
def test_streamed_matmuls_equal_numpy(heads, row_count, block_count, column_count, dtype):
    rng, size = np.random.default_rng(0), block_count * cpu_streaming.ROW_ALIGNMENT
    x = rng.normal(size=(*heads, row_count, size)).astype(np.float32)
    matrix = rng.uniform(-9, 9, (*heads, size, column_count)).astype(jnp.dtype(dtype))
    results = jax.jit(
        lambda x, y: (cpu_streaming.multiply_matrices(x, y), cpu_streaming.multiply_transposed(x, y.mT)),
        compiler_options=STREAMING_BACKEND.compiler_options,
    )(x, matrix)
    for actual in results:
        np.testing.assert_allclose(actual, x @ matrix.astype(float), atol=1e-4)


def test_only_the_engine_streams_matmuls():
    """A user's `jax.jit` may lack `compiler_options`, and a gradient would hold every product."""
    config, tokens = create_tiny_config(), np.ones((1, 4), np.int32)
    lm = LM(config, create_random_variables(config))
    cache = allocate(cache_layout(config, 1, 32, "bfloat16"), lm.model.backend)

    def trace_step(model):
        return str(jax.make_jaxpr(lambda: step(model, lm.variables, cache, tokens, np.int32([4])))())

    assert " reduce[" not in trace_step(lm.model)
    assert (" reduce[" in trace_step(lm.functions.model)) == lm.model.backend.is_cpu


@pytest.mark.parametrize("row_count", [3, 20, 100])
@pytest.mark.parametrize("has_cpu_bfloat16", [False, True])
def test_bfloat16_matmul_is_the_same_with_and_without_instructions(row_count, has_cpu_bfloat16):
    rng, backend = (
        np.random.default_rng(0),
        Backend("cpu", has_cpu_bfloat16=has_cpu_bfloat16, streams_matmuls=True),
    )
    x, weight = (rng.normal(size=(count, 48)).astype(jnp.bfloat16) for count in (row_count, 33))
    actual = jax.jit(lambda x, weight: matmul.apply_weight(x, weight, "bfloat16", backend))(
        x.astype(np.float32), weight
    )
    np.testing.assert_allclose(actual, x.astype(float) @ weight.astype(float).T, atol=1e-4)
