import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv import RopeConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.ops.rope import apply_rope

UNSCALED = 10_000.0 ** (-np.arange(32) / 32)
apply_rope = jax.jit(apply_rope, static_argnums=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rotation_is_a_complex_product_with_float32_angles(dtype):
    # bfloat16 cannot tell 256 from 257, nor 8190 from 8191.
    positions = np.array([0, 256, 257, 8190, 8191])
    x = np.tile(np.random.default_rng(0).normal(size=64), (5, 1)).astype(jnp.dtype(dtype))
    pairs = x[:, :32].astype(float) + 1j * x[:, 32:].astype(float)
    expected = pairs * np.exp(1j * positions[:, None] * UNSCALED)
    rotated = apply_rope(x, positions, RopeConfig())
    np.testing.assert_allclose(rotated, np.hstack([expected.real, expected.imag]), atol=2e-3)


def test_a_fraction_leaves_the_last_channels_unchanged():
    x, positions = np.arange(16, dtype=np.float32)[None], np.array([5])
    rotated = np.asarray(apply_rope(x, positions, RopeConfig(fraction=0.5)))
    np.testing.assert_allclose(rotated[:, :8], apply_rope(x[:, :8], positions, RopeConfig()), atol=1e-6)
    np.testing.assert_array_equal(rotated[:, 8:], x[:, 8:])


def test_linear_scaling_divides_every_frequency():
    np.testing.assert_allclose(
        compute_frequencies(RopeConfig(scaling="linear", factor=4), 64), UNSCALED / 4, 1e-6
    )


@pytest.mark.parametrize("scaling", ["llama3", "yarn"])
@pytest.mark.parametrize("factor", [8, 32])
def test_blended_scalings_keep_fast_frequencies_and_divide_slow_ones(scaling, factor):
    rope = RopeConfig(scaling=scaling, factor=factor, original_context=2048, slow_turns=1, fast_turns=4)
    slowdown, turns = UNSCALED / compute_frequencies(rope, 64), 2048 * UNSCALED / (2 * np.pi)
    np.testing.assert_allclose(slowdown[turns > 6], 1, 1e-6)
    np.testing.assert_allclose(slowdown[turns < 0.7], factor, 1e-6)
    assert (np.diff(slowdown[(turns > 1) & (turns < 4)]) > 0).all()
