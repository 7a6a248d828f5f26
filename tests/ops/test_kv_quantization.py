import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv.ops.kv_quantization import _INT4_CLIP_RATIOS, KVArray, quantize
from jaxkv.runtime.backend import Backend
from tests.helpers import STREAMING_BACKEND

# The relative error for normally distributed values: the step between levels over sqrt(12).
ERRORS = {"float32": 0, "float16": 3e-4, "bfloat16": 2e-3, "int8": 0.008, "fp8": 0.03, "int4": 0.11}


@functools.partial(jax.jit, static_argnums=1)
def round_trip(x, dtype):
    return quantize(x, dtype).dequantize("float32")


def create_vectors(dim=64):
    return np.random.default_rng(0).normal(size=(200, dim)).astype(np.float32)


@pytest.mark.parametrize(("dtype", "dim"), [*((dtype, 64) for dtype in ERRORS), ("int4", 7)])
def test_a_format_is_as_exact_as_its_bits_allow(dtype, dim):
    x = create_vectors(dim)
    assert np.linalg.norm(round_trip(x, dtype) - x) <= ERRORS[dtype] * np.linalg.norm(x)


def test_int4_scales_minimize_the_error_when_the_compiler_reorders_sums():
    x, options = create_vectors(), STREAMING_BACKEND.compiler_options
    stored = jax.jit(lambda x: quantize(x, "int4"), compiler_options=options)(x)
    groups = x.reshape(*stored.scales.shape, 1, -1)
    scales = np.abs(groups).max(-1, keepdims=True) / 7.5 * np.float32(_INT4_CLIP_RATIOS)[:, None]
    scales = scales.astype(jnp.bfloat16).astype(np.float32)
    rounded = (np.round(np.clip(groups / scales, -7.5, 7.5) + 7.5) - 7.5) * scales
    actual = np.square(stored.dequantize("float32") - x).reshape(*stored.scales.shape, -1).sum(-1)
    np.testing.assert_allclose(actual, np.square(rounded - groups).sum(-1).min(-1), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "fp8", "int4"])
def test_each_vector_is_scaled_alone_so_zeros_and_huge_values_are_safe(dtype):
    x = create_vectors()
    sizes = np.float32([0, 2**20, 2**-20, *[1] * 197])[:, None]
    np.testing.assert_allclose(round_trip(x * sizes, dtype), round_trip(x, dtype) * sizes, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "dim"), [("int8", 64), ("fp8", 64), ("int4", 64), ("int4", 48), ("int4", 7)]
)
def test_matmuls_on_quantized_data_equal_those_on_dequantized_data(dtype, dim):
    generator, backend = np.random.default_rng(1), Backend("gpu")
    stored = quantize(create_vectors(dim).reshape(2, 2, 50, dim), dtype)
    queries, probabilities = (generator.random((2, 2, 3, size), np.float32) for size in (dim, 50))
    dequantized = np.asarray(stored.dequantize("float32"))
    np.testing.assert_allclose(stored.compute_scores(queries, backend), queries @ dequantized.mT, atol=1e-4)
    weighted_sum = stored.compute_weighted_sum(probabilities, np.float32, backend)
    np.testing.assert_allclose(weighted_sum, probabilities @ dequantized, atol=1e-4)


def test_every_finite_fp8_value_is_dequantized_exactly():
    data = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)
    data = data[np.isfinite(data)].reshape(1, 1, 1, -1)
    array = KVArray(data, np.full((1, 1, 1, 1), 2, np.float32), "fp8", data.size)
    actual = jax.jit(lambda x: x.cast(jnp.float32, Backend("cpu")).data)(array)
    np.testing.assert_array_equal(actual, 2 * data.astype(np.float32))
