import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.config.conversion import ConversionTarget
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.conversion.latent import _sum_rotations, estimate_rank_losses, factorize_layer
from jaxkv.conversion.layer_hook import Activations, LayerHook
from jaxkv.conversion.targets import create_target_config
from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.errors import JaxkvError
from jaxkv.ops.rope import apply_rope
from tests.conversion.test_convert import CONFIG, GEMMA_OVERRIDES, OPTIONS, TOKENS
from tests.helpers import (
    GPT2_KIND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
)

PROMPT = create_random_tokens(20, seed=3)


def create_layer(config):
    """The weights of a one-layer model, and moments of random inputs and gradients with uneven scales."""
    generator, size = np.random.default_rng(0), 2 * config.num_kv_heads * config.head_dim
    inputs = np.column_stack([generator.normal(1, 0.8 ** np.arange(32), (500, 32)), np.ones(500)])
    gradients = generator.normal(0, 0.9 ** np.arange(size), (500, size))
    moments = {
        "inputs": inputs.T @ inputs,
        "fisher": np.diag(np.square(gradients).sum(0)),
        "rotations": np.ones((config.num_kv_heads, 1)) * (np.arange(config.head_dim) < 2),
    }
    return jax.device_get(create_random_variables(config)["params"]), moments, inputs[:, :-1]


def assert_conversion_is_exact(config, params, moments, target):
    converted = create_target_config(config, target, target.kv_rank)
    layer = factorize_layer(config, converted, 0, params["layer_0"], moments)
    np.testing.assert_allclose(
        compute_uncached_logits(converted, {"params": params | {"layer_0": layer}}, PROMPT),
        compute_uncached_logits(config, {"params": params}, PROMPT),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("overrides", "rank"),
    [
        (GPT2_KIND | {"num_kv_heads": 4}, 32),
        (GPT2_KIND | {"num_kv_heads": 4}, 64),
        (GEMMA_OVERRIDES | {"num_kv_heads": 1, "attention_gate": True}, 16),
    ],
    ids=["hidden size", "cache size", "RoPE"],
)
def test_full_rank_reproduces_the_layer(overrides, rank):
    config = create_tiny_config(num_layers=1, **overrides)
    assert_conversion_is_exact(config, *create_layer(config)[:2], ConversionTarget(kv_rank=rank))


def test_constant_rotation_replaces_rope_at_a_constant_distance():
    config = create_tiny_config(num_layers=1, rope=RopeConfig(amplitude=1.2))
    params, moments, inputs = create_layer(config)
    rotation = np.exp(-5j * compute_frequencies(config.rope, 8))
    moments["rotations"] = np.tile(np.append(rotation.real, rotation.imag), (2, 1))
    converted = create_target_config(config, ConversionTarget(kv_rank=36, rope_head_dim=4), 36)
    weights, layer = params["layer_0"], factorize_layer(config, converted, 0, params["layer_0"], moments)

    def project(name, x):
        return layer[name] @ x + layer[f"{name}_bias"]

    def compute_scores(queries, keys, rope):
        return (apply_rope(queries, np.array(5), rope) * apply_rope(keys, np.array(0), rope)).sum(-1)

    queries, keys = (weights[name] @ x for name, x in zip(("query", "key"), inputs[:2], strict=True))
    expected = compute_scores(queries.reshape(2, 2, 8), keys.reshape(2, 1, 8), config.rope)
    queries, latent = project("query", inputs[0]).reshape(2, 2, 12), project("latent", inputs[1])
    actual = (queries[..., :8] * project("key_up", latent[:32]).reshape(2, 1, 8)).sum(-1)
    actual += compute_scores(queries[..., 8:], latent[32:], converted.rope)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_rotary_key_is_exact_for_heads_that_differ_by_a_complex_factor():
    config = create_tiny_config(num_layers=1, qkv_bias=True, rope=RopeConfig(fraction=0.5, amplitude=1.2))
    params, moments, _ = create_layer(config)
    for name in ("key", "key_bias"):
        params["layer_0"][name] = rows = params["layer_0"][name].copy()
        pairs = (rows[:2] + 1j * rows[2:4]).T * np.array([0.5 - 1j, -2 + 0.3j])
        rows[8:12] = np.concatenate([pairs.T.real, pairs.T.imag])
    assert_conversion_is_exact(config, params, moments, ConversionTarget(kv_rank=28, rope_head_dim=4))


def test_mean_rotation_matches_closed_form_under_uniform_attention():
    config = create_tiny_config(num_layers=1, rope=RopeConfig(amplitude=1.2))
    activations = {
        name: Activations(None, jnp.zeros((1, 8, size))) for name, size in (("query", 32), ("key", 16))
    }
    sums = jax.jit(_sum_rotations, static_argnums=0)(LayerHook(config, config.get_layer_spec(0)), activations)
    expected = 1.2**2 * np.exp(-1j * np.arange(8)[:, None] * compute_frequencies(config.rope, 8)).mean(0)
    actual = sums / 2  # one sampled position, and two query heads per KV head
    np.testing.assert_allclose(actual, np.tile(np.append(expected.real, expected.imag), (2, 1)), atol=1e-5)


def test_factorization_attains_the_optimal_weighted_error_with_balanced_channels(monkeypatch):
    for name in ("_INPUT_DAMPING", "_INPUT_RIDGE", "_FISHER_DAMPING"):
        monkeypatch.setattr(f"jaxkv.conversion.latent.{name}", 0)
    config = create_tiny_config(num_layers=1, **GPT2_KIND)
    params, moments, inputs = create_layer(config)
    weights, converted = params["layer_0"], create_target_config(config, ConversionTarget(kv_rank=12), 12)
    layer = factorize_layer(config, converted, 0, weights, moments)
    latent = inputs @ layer["latent"].T + layer["latent_bias"]
    expected, actual = (
        np.hstack([x @ source[name].T + source[f"{name}_bias"] for name in names])
        * moments["fisher"].diagonal() ** 0.5
        for x, source, names in ((inputs, weights, ("key", "value")), (latent, layer, ("key_up", "value_up")))
    )
    optimum = np.square(np.linalg.svdvals(expected - expected.mean(0))[12:]).sum()  # Eckart-Young
    assert np.square(actual - expected).sum() == pytest.approx(optimum, rel=0.01)
    assert estimate_rank_losses(config, 0, weights, moments, None)[12] == pytest.approx(optimum, rel=0.01)
    np.testing.assert_allclose(latent.mean(0), 0, atol=1e-4)
    assert 0.6 < latent.std(0).min() < latent.std(0).max() < 1.4


@pytest.mark.parametrize("rope", [RopeConfig(1e5), RopeConfig(5e5, "llama3", 8, 8192, 1, 4, fraction=0.5)])
def test_rotary_key_keeps_the_highest_frequencies(rope):
    config = create_tiny_config(head_dim=64, rope=rope)
    converted = create_target_config(config, ConversionTarget(kv_rank=40, rope_head_dim=24), 40)
    np.testing.assert_allclose(compute_frequencies(converted.rope, 24), compute_frequencies(rope, 64)[:12])
    assert converted.get_cache_shape(converted.get_layer_spec(0)) == (1, 40, 0)


@pytest.mark.slow
def test_convert_at_full_rank_reproduces_the_model():
    lm = create_tiny_lm(CONFIG)
    result = jaxkv.convert(lm, data=TOKENS, kv_rank=32, **OPTIONS)
    np.testing.assert_allclose(result.model.logits(PROMPT), lm.logits(PROMPT), atol=1e-4)
    assert (result.after.kv_rank, 2 * result.after.bytes_per_token) == (32, result.before.bytes_per_token)


@pytest.mark.slow
def test_convert_command_saves_a_model_with_a_rotary_key(tmp_path, capsys, monkeypatch):
    alphabet = "".join(map(chr, range(65, 126)))
    config = create_tiny_config(num_layers=1, max_context=32)
    create_tiny_lm(config, CharTokenizer(alphabet)).save(tmp_path / "source")
    (tmp_path / "text.txt").write_text("".join(alphabet[token] for token in TOKENS))
    monkeypatch.chdir(tmp_path)
    command = "convert --model source --kv-rank 20 --rope-head-dim 4 --max-tokens 64"
    main([*command.split(), "--data", "text.txt", "--json"])
    printed, lm = json.loads(capsys.readouterr().out), jaxkv.load("runs/source-rank20-rope4")
    assert (printed["after"]["kv_rank"], printed["after"]["bytes_per_token"]) == (20, 20 * 4)
    assert "kv_rank" not in printed["before"] and lm.config.kv_lora_rank == 16


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({}, {}, "needs one of kv_heads, kv_rank and bytes_per_token$"),
        ({}, {"kv_heads": 1, "kv_rank": 8}, "not kv_heads and kv_rank"),
        ({}, {"kv_rank": 0}, r"kv_rank \(0\) must be between 1 and 32"),
        ({}, {"kv_rank": 33}, "between 1 and 32"),
        ({}, {"kv_rank": 1.5}, "kv_rank must be a whole number"),
        ({}, {"kv_rank": [8, 8, 8]}, "3 values, and the model has 2 layers"),
        ({}, {"kv_rank": 8, "method": "mean"}, "method=mean needs kv_heads"),
        ({}, {"kv_rank": 8, "allocate": "kv_heads"}, "allocate needs bytes_per_token"),
        ({}, {"kv_rank": 8, "rope_head_dim": 8}, "must exceed rope_head_dim"),
        ({}, {"kv_rank": 16, "rope_head_dim": 10}, "at most the 8 channels"),
        ({}, {"kv_rank": 16, "rope_head_dim": 3}, "must be even"),
        ({}, {"kv_heads": 1, "rope_head_dim": 4}, "cannot be combined with kv_heads"),
        ({}, {"bytes_per_token": 31}, "must be at least 32"),
        ({}, {"bytes_per_token": 127, "allocate": "kv_heads"}, "must be at least 128"),
        ({"num_kv_heads": (2, 1)}, {"kv_heads": 2}, "must divide the model's 1 in layer 1"),
        ({"positions": "learned"}, {"kv_rank": 8, "rope_head_dim": 4}, "needs a model with RoPE"),
        ({"qk_norm": True}, {"kv_rank": 8, "rope_head_dim": 4}, "with qk_norm cannot be converted"),
        ({"kv_lora_rank": 16}, {"kv_rank": 8}, "with kv_lora_rank cannot be converted"),
        ({"tie_kv": True}, {"kv_heads": 1}, "with tie_kv cannot be converted"),
        ({"kv_share": 2}, {"kv_rank": 8}, "with kv_share cannot be converted"),
        ({"attention_gate": True}, {"kv_heads": 1}, "with attention_gate cannot be converted with kv_heads"),
    ],
)
def test_invalid_target_raises_before_writing_output(tmp_path, overrides, arguments, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.convert(create_tiny_lm(create_tiny_config(**overrides)), out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
