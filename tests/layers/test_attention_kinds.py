"""Per-layer KV heads, cross-layer sharing, tied keys, the output gate and latent caches."""

import jax
import numpy as np
import pytest
from flax import traverse_util

import jaxkv
from jaxkv import JaxkvError
from jaxkv.checkpoints.weights import get_weight_shapes
from jaxkv.runtime.backend import Backend
from tests.helpers import (
    STREAMING_BACKEND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
)
from tests.numpy_reference import compute_numpy_logits
from tests.test_attention import compute_cached_logits

KINDS = {
    "per-layer": {"num_kv_heads": (4, 1)},
    "shared": {"kv_share": 2},
    "tied": {"tie_kv": True},
    "gated": {"attention_gate": True},
    "mla": {"kv_lora_rank": 10, "rope_head_dim": 6, "num_kv_heads": 4},
    "latent": {"kv_lora_rank": (12, 20), "latent_norm": False},
}
# Two prompts share a prefix, and the third reuses a sequence.
PROMPTS = [create_random_tokens(20), [*create_random_tokens(18), 1, 2, 3], [5, 6] * 4]
GREEDY = {"temperature": 0, "max_new_tokens": 10}


def create_random_config(kind, seed):
    """A config of this kind, with a random choice of every option that affects attention."""
    generator = np.random.default_rng([seed, list(KINDS).index(kind)])

    def choose_option(*options):
        return options[generator.integers(len(options))]

    changes = {
        name: choose_option(False, True) for name in ("qkv_bias", "out_bias", "qk_norm", "attention_gate")
    }
    changes |= {
        "norm": choose_option("rms", "layer"),
        "window": choose_option(None, 8),
        "head_dim": choose_option(6, 8),
    }
    changes |= {
        "positions": choose_option("rope", "learned"),
        "attention_softcap": choose_option(None, None, 3),
    }
    changes |= {
        "num_kv_heads": choose_option(1, 2, 4),
        "kv_share": choose_option(None, 2) if kind in ("tied", "mla") else None,
    }
    if kind == "mla":
        changes |= {
            "positions": "rope",
            "q_lora_rank": choose_option(None, 12),
            "value_head_dim": choose_option(None, 5, 16),
        }
    return create_tiny_config(**changes | KINDS[kind])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("kind", KINDS)
def test_cached_and_uncached_logits_equal_numpy(kind, seed):
    config, texts = create_random_config(kind, seed), [create_random_tokens(n, n) for n in (36, 15)]
    variables, schedule = (
        create_random_variables(config),
        [(16, [16, 3])] * 2 + [(3, [1, 2])] * 4 + [(3, [0, 1])],
    )
    backend = (STREAMING_BACKEND, Backend("gpu"), Backend("tpu"))[seed]
    cached = compute_cached_logits(config, variables, texts, schedule, backend)
    for text, logits in zip(texts, cached, strict=True):
        expected = compute_numpy_logits(config, variables, text)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
        np.testing.assert_allclose(compute_uncached_logits(config, variables, text), expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_declared_sizes_equal_the_real_weights_and_cache(kind):
    for seed in range(6):
        config, kv_dtype = create_random_config(kind, seed), ("float32", "int8", "int4")[seed % 3]
        variables = jax.eval_shape(jaxkv.Decoder(config).init, jax.random.key(0), np.zeros((1, 2), np.int32))
        weights = traverse_util.flatten_dict(variables["params"], sep=".")
        assert get_weight_shapes(config) == {name: weight.shape for name, weight in weights.items()}
        size = jaxkv.cache_size(config, batch=3, context=20, kv_dtype=kv_dtype)
        assert size.parameters == sum(weight.size for weight in weights.values())
        cache = jax.eval_shape(lambda: jaxkv.allocate(jaxkv.cache_layout(config, 3, 20, kv_dtype)))  # noqa: B023
        assert size.allocated_bytes == sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))


@pytest.mark.parametrize(
    ("kind", "channels"),
    [("per-layer", 80), ("shared", 32), ("tied", 32), ("gated", 64), ("mla", 32), ("latent", 32)],
)
def test_cache_holds_the_expected_channels_per_token(kind, channels):
    assert jaxkv.cache_size(create_tiny_config(**KINDS[kind])).bytes_per_token == 4 * channels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "platform", "options", "draft"),
    [
        ("per-layer", "cpu", {"mesh": {"data": 2, "model": 4}}, None),
        ("shared", "gpu", {"page_size": 4, "pages": 24}, "model"),
        ("tied", "tpu", {"page_size": 4, "pages": 24, "mesh": {"model": 4}}, None),
        ("mla", "gpu", {"page_size": 4, "pages": 24, "mesh": {"model": 2}}, "lookup"),
        ("latent", "cpu", {"page_size": 4}, "lookup"),
    ],
)
def test_engine_equals_the_uncached_model(monkeypatch, kind, platform, options, draft):
    config = create_tiny_config(
        **KINDS[kind], **({} if kind == "shared" else {"window": 24, "global_layers": [1]})
    )
    expected = [generate_uncached(create_tiny_lm(config), prompt, 10) for prompt in PROMPTS]
    if platform != "cpu":
        monkeypatch.setenv("JAXKV_EMULATE", platform)
    lm = create_tiny_lm(config, max_batch=2, **options)
    draft = create_tiny_lm(config, seed=1) if draft == "model" else draft
    assert [x.tokens for x in lm.generate(PROMPTS, draft=draft, **GREEDY)] == expected
    assert lm.stats.reused_tokens == 18


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["per-layer", "shared", "tied", "mla"])
def test_quantized_cache_and_weights_stay_near_the_exact_logits(kind):
    lm, tokens = create_tiny_lm(create_tiny_config(**KINDS[kind])), create_random_tokens(12)
    exact, quantized = lm.logits(tokens), lm.with_options(kv_dtype="fp8", weights="int8")
    (logits,) = compute_cached_logits(
        lm.config, quantized.variables, [tokens], [(4, [4])] * 3, kv_dtype="fp8"
    )
    assert 1e-3 < np.abs(logits - exact).mean() < 0.1 * np.abs(exact).mean()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_heads": (4, 2, 1)}, "num_kv_heads has 3 values, and num_layers is 2"),
        ({"num_kv_heads": (4, 3)}, r"num_kv_heads \(3\) must divide"),
        ({"num_kv_heads": (4, 0)}, "num_kv_heads must be between"),
        ({"num_kv_heads": (4, 1), "kv_share": 2}, "layers 0 and 1 share a cache"),
        ({"window": 8, "global_layers": [1], "kv_share": 2}, "layers 0 and 1 share a cache"),
        ({"tie_kv": True, "kv_lora_rank": 8}, "kv_lora_rank and tie_kv cannot be combined"),
        ({"rope_head_dim": 4}, "rope_head_dim needs kv_lora_rank"),
        ({"kv_lora_rank": 8, "rope_head_dim": 3}, r"rope_head_dim \(3\) must be even"),
        ({"kv_lora_rank": 8, "rope_head_dim": 4, "positions": "learned"}, "needs positions"),
    ],
)
def test_invalid_combination_is_rejected_by_name(changes, message):
    with pytest.raises(JaxkvError, match=message):
        create_tiny_config(**changes)


def test_default_values_give_an_equal_config():
    assert create_tiny_config(num_kv_heads=[2, 2], kv_share=1, tie_kv=False) == create_tiny_config()
