import chex
import numpy as np
import pytest

from tests.helpers import (
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
)

CONFIG = create_tiny_config(qkv_bias=True, mlp_bias=True)


def test_loaded_weights_are_fused_and_split_to_stored_format():
    lm, stored, tokens = create_tiny_lm(CONFIG), create_random_variables(CONFIG), create_random_tokens(9)
    layer = lm.variables["params"]["layer_1"]
    assert {"qkv", "qkv_bias", "gate_up", "gate_up_bias"} <= layer.keys()
    assert not {"query", "key_bias", "gate", "up"} & layer.keys()
    chex.assert_trees_all_equal(lm.get_stored_variables(), stored)
    np.testing.assert_allclose(lm.logits(tokens), compute_uncached_logits(CONFIG, stored, tokens), atol=1e-5)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_tensor_parallelism_splits_fused_weights(weights):
    lm, tokens = create_tiny_lm(CONFIG, weights=weights), create_random_tokens(9)
    sharded = lm.with_options(mesh={"model": 2})
    assert "qkv" not in sharded.variables["params"]["layer_0"]
    np.testing.assert_allclose(sharded.logits(tokens), lm.logits(tokens), atol=1e-3)
