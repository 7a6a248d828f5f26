import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.ops.matmul import Int8Matrix, apply_weight
from jaxkv.runtime.backend import Backend
from tests.helpers import (
    GPT2_KIND,
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
)


@pytest.mark.parametrize("changes", [{}, GPT2_KIND | {"tie_embeddings": True}], ids=["llama", "gpt2"])
@pytest.mark.slow
def test_int8_weights_are_accurate_and_match_sizer(changes):
    config, prompt = create_tiny_config(**changes), create_random_tokens(20)
    reference_logits, lm = create_tiny_lm(config).logits(prompt), create_tiny_lm(config, weights="int8")
    assert 0 < np.linalg.norm(lm.logits(prompt) - reference_logits) < 0.05 * np.linalg.norm(reference_logits)
    assert lm.weight_bytes == jaxkv.cache_size(config, weights="int8").weight_bytes
    assert lm.generate(prompt, temperature=0, max_new_tokens=8).tokens == generate_uncached(lm, prompt, 8)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_int8_matmul_preserves_small_activations_with_outlier(platform, batch_size):
    generator = np.random.default_rng(0)
    weight = Int8Matrix(generator.integers(-127, 128, (5, 96), np.int8), generator.random(5, np.float32))
    x = generator.normal(size=(batch_size, 96)).astype(np.float32)
    x[:, 0], weight.values[:, 0] = 300, 0
    expected = x @ (weight.values * weight.scales[:, None]).T
    actual = jax.jit(apply_weight, static_argnums=(2, 3))(x, weight, "float32", Backend(platform))
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
