"""The uncached pass, the other tests' reference, against a plain NumPy decoder in float64."""

import re

import jax
import numpy as np
import pytest

from jaxkv import Decoder
from jaxkv.runtime.backend import Backend
from tests.helpers import (
    GPT2_KIND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
)
from tests.numpy_reference import compute_numpy_logits

CONFIGS = {
    "six heads on two": create_tiny_config(num_heads=6, head_dim=8),
    "gpt2 kind": create_tiny_config(**GPT2_KIND, num_kv_heads=4, tie_embeddings=True),
    "mqa with a window": create_tiny_config(num_kv_heads=1, window=5, activation="relu2"),
    "gemma kind": create_tiny_config(
        **dict.fromkeys(("norm_offset", "qk_norm", "post_norms"), True),
        activation="gelu",
        window=5,
        global_layers=[1],
        window_rope={"theta": 50},
        embed_scale=3,
        attention_scale=0.5,
        attention_softcap=2,
        logit_softcap=3,
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_decoder_equals_numpy(name):
    config, tokens = CONFIGS[name], create_random_tokens(20)
    variables = create_random_variables(config)
    expected = compute_numpy_logits(config, variables, tokens)
    np.testing.assert_allclose(compute_uncached_logits(config, variables, tokens), expected, atol=1e-4)


def test_a_bfloat16_model_stays_near_float64():
    config, tokens = create_tiny_config(dtype="bfloat16"), create_random_tokens(20)
    variables = create_random_variables(config)
    error = compute_uncached_logits(config, variables, tokens) - compute_numpy_logits(
        config, variables, tokens
    )
    assert 0 < np.abs(error).mean() < 0.03


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_float32_matmuls_request_full_precision(platform):
    config = create_tiny_config(num_layers=1)
    forward = jax.jit(Decoder(config, Backend(platform)).apply)
    text = forward.lower(create_random_variables(config), np.zeros((2, 4), np.int32)).as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", text)
    assert matmuls
    assert all("[HIGHEST, HIGHEST]" in matmul for matmul in matmuls)
