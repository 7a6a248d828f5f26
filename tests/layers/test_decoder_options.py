"""The config fields of pretrained families, in training, quantized caches and conversion."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.conversion.layer_hook import Activations, LayerHook
from jaxkv.conversion.projection import summarize_heads
from jaxkv.conversion.refit import _get_residual_targets
from jaxkv.training.job import prepare_job
from tests.helpers import (
    DECODER_OPTIONS,
    LONGROPE,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
)
from tests.training.fixtures import no_plot  # noqa: F401

TOKENS = np.array(create_random_tokens(400))


@pytest.mark.slow
@pytest.mark.usefixtures("no_plot")
def test_fine_tuning_updates_every_weight(tmp_path):
    changes = DECODER_OPTIONS["per-layer"] | DECODER_OPTIONS["parallel"] | DECODER_OPTIONS["post-LN"]
    lm = create_tiny_lm(create_tiny_config(**changes | {"norm_weights": True, "qkv_bias": False}))
    options = {
        "steps": 1,
        "batch": 2,
        "context": 16,
        "optimizer": "adamw",
        "weight_decay": 0,
        "progress": False,
    }
    tuned = jaxkv.load(jaxkv.train(lm, TOKENS, tmp_path / "run", **options).folder)
    assert tuned.config == lm.config
    is_equal = jax.tree.map(np.array_equal, tuned.get_stored_variables(), lm.get_stored_variables())
    assert not [path for path, value in jax.tree.leaves_with_path(is_equal) if value]


@pytest.mark.slow
def test_shared_layer_uses_the_smoothing_of_the_cache_that_it_reads():
    lm = create_tiny_lm(create_tiny_config(**DECODER_OPTIONS["per-layer"]), kv_dtype="int4")
    first, _, shared = (lm.variables["smoothing"][f"layer_{index}"] for index in range(3))
    assert jax.tree.all(jax.tree.map(np.array_equal, first, shared))


@pytest.mark.parametrize(("context", "expected"), [(None, 16), (16, 16), (17, 64)])
def test_context_selects_longrope_factors(context, expected):
    lm = create_tiny_lm(create_tiny_config(rope=LONGROPE))
    job = prepare_job(lm, TOKENS, context=context)
    for config in (job.config, lm.extend_context(context).config, lm.with_options(context=context).config):
        assert config.max_context == expected


@pytest.mark.parametrize(
    "changes",
    [
        DECODER_OPTIONS["post-LN"],
        DECODER_OPTIONS["parallel"],
        {"norm_position": "none", "residual_scale": 0.5},
    ],
)
def test_refit_target_follows_the_output_of_its_matrix(changes):
    config = create_tiny_config(**changes)
    hook, weights = LayerHook.from_config(config, 0), create_random_variables(config)["params"]["layer_0"]
    x, change = np.random.default_rng(0).normal(size=(2, 1, 3, 32)).astype(np.float32)

    @jax.jit
    def compute_targets(perturbations):
        return _get_residual_targets(hook, *hook.run_layer(weights, x, perturbations=perturbations))

    zeros = dict.fromkeys(("output", "down"), 0 * change)
    for name in zeros:
        difference = compute_targets(zeros | {name: change})[name] - compute_targets(zeros)[name]
        np.testing.assert_allclose(difference, change, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"qkv_clip": 1}, {"kv_rank": 8}, "qkv_clip .*: .*not linear"),
        ({"kv_shared_layers": 1}, {"kv_heads": 1}, "kv_shared_layers .*: .*own key and value matrices"),
        (DECODER_OPTIONS["output norms"], {"kv_heads": 1}, "qk_norm_across_heads .*; use kv_rank"),
        ({"rope": LONGROPE}, {"kv_rank": 8, "rope_head_dim": 2}, "long_factors .*; use kv_rank alone"),
    ],
)
def test_conversion_error_gives_the_reason(changes, target, message):
    with pytest.raises(jaxkv.JaxkvError, match=message):
        jaxkv.convert(create_tiny_lm(create_tiny_config(**changes)), **target)


def test_key_moments_omit_the_offset_of_unrotated_channels():
    hook = LayerHook.from_config(create_tiny_config(rope={"fraction": 0.25}), 0)
    keys = np.ones((1, 3, 16), np.float32)
    moments = summarize_heads(hook, {"key": Activations(keys, jax.device_put(keys))}, {"key": keys})
    assert moments["key"]["activations"].reshape(16, 16).diagonal().tolist() == [3, 3, 0, 0, 0, 0, 0, 0] * 2


def test_sizer_repeats_the_pattern_of_layers_without_rope():
    assert jaxkv.cache_size("smollm3-3b", layers=9).shape.config.layers_without_rope == (3, 7)
