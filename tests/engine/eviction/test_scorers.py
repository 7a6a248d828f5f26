import errno
import json
from unittest import mock

import numpy as np
import pytest

import jaxkv
from jaxkv import JaxkvError
from jaxkv.engine.eviction.cached_prompt import CachedPrompt, get_head_counts
from jaxkv.engine.eviction.calibration import compute_shares
from jaxkv.engine.eviction.scorers import ReconstructionScorer, SnapKVScorer
from tests.engine.eviction.test_budgeted_cache import KINDS, mark_slow_except
from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm
from tests.numpy_reference import compute_numpy_logits


def cache_prompt(lm, tokens):
    return CachedPrompt(lm.functions, None, lm.get_cache_layout(1, 64).prefill_layout, np.array(tokens))


def compute_weights(lm, tokens):
    """[layers, query heads, queries, keys], from NumPy."""
    probabilities = []
    compute_numpy_logits(lm.config, lm.get_stored_variables(), tokens, probabilities=probabilities)
    return np.reshape(probabilities, (lm.config.num_layers, lm.config.num_heads, len(tokens), -1))


@pytest.mark.parametrize("kind", mark_slow_except(["gqa", "ring-and-global", "shared", "mla"], "gqa"))
def test_measured_attention_equals_numpy(kind):
    lm, tokens = create_tiny_lm(create_tiny_config(**KINDS[kind])), create_random_tokens(30)
    measured = cache_prompt(lm, tokens).measure_attention([1, 2, 3], start=28, observed=range(5, 30))
    weights = compute_weights(lm, [*tokens[:28], 1, 2, 3])[:, :, 28:, 5:30]
    weights[..., 23:] = 0  # the queries' own tokens
    head_counts = get_head_counts(lm.config)
    weights = weights.reshape(len(head_counts), lm.config.kv_share or 1, head_counts[0], -1, 25)
    np.testing.assert_allclose(measured.max, weights.max((1, 3)).reshape(-1, 25), atol=1e-5)
    if lm.config.has_grouped_attention:
        np.testing.assert_allclose(measured.mean, weights.mean(3).max(1).reshape(-1, 25), atol=1e-5)


def test_built_in_scores_equal_numpy():
    lm, tokens = create_tiny_lm(), create_random_tokens(20)
    prompt = cache_prompt(lm, tokens)
    repeated = compute_weights(lm, tokens * 2)[:, :, 20:, :20].reshape(4, -1, 20)
    np.testing.assert_allclose(ReconstructionScorer().score_tokens(prompt), repeated.max(1), atol=1e-5)
    means = compute_weights(lm, tokens)[:, :, 10:, :10].reshape(4, -1, 10).mean(1)
    pooled = np.stack([means[:, max(0, index - 3) : index + 4].max(1) for index in range(10)], 1)
    np.testing.assert_allclose(SnapKVScorer().score_tokens(prompt)[:, :10], pooled, atol=1e-5)


@pytest.mark.parametrize("eviction", ["reconstruction", "snapkv", "recent"])
def test_a_prompt_of_any_length_is_compressed(eviction):
    lm = create_tiny_lm(kv_budget=16, eviction=eviction)
    for length in (2, 3, 62):
        assert len(lm.generate(create_random_tokens(length), max_length=64, seed=0).tokens) == 64 - length
    if eviction == "recent":
        assert lm.prefix(create_random_tokens(30)).kept_positions[1][0].tolist() == [
            *range(4),
            *range(18, 30),
        ]


def test_heads_compete_for_a_quarter_of_the_slots():
    scores = np.array([[[9, 8, 7, 0], [0, 0, 6, 0], [1, 1, 1, 1], [2, 2, 2, 2]]])
    assert compute_shares(scores).tolist() == [0.75, 0.25, 0, 0]
    outside_window = np.full((1, 4, 36), -np.inf)
    assert compute_shares(np.concatenate([outside_window, scores], 2)).tolist() == [0.075, 0.025, 0, 0]


def test_calibration_is_stored_for_each_model(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path))

    def get_capacities(seed=0):
        return [layer.capacities for layer in create_tiny_lm(seed=seed, kv_budget=16).compressor.layers]

    calibrated = get_capacities()
    (path,) = (tmp_path / "budgets").glob("*.json")
    path.write_text(json.dumps({"format_version": 1, "shares": [0, 0, 0, 1]}))
    assert get_capacities() == [(8, 8), (8, 40)] != calibrated
    assert get_capacities(seed=1) != [(8, 8), (8, 40)]
    path.write_text('{"format_version": 1, "sha')
    assert get_capacities() == calibrated
    path.unlink()
    monkeypatch.setattr("pathlib.Path.write_text", mock.Mock(side_effect=OSError(errno.EROFS, "read-only")))
    assert get_capacities() == calibrated
    assert not path.exists()


def test_a_scorer_with_the_wrong_shape_is_reported():
    @jaxkv.register_scorer("transposed")
    class TransposedScorer(jaxkv.Scorer):
        is_calibrated = False

        def score_tokens(self, prompt):
            return np.zeros((len(prompt.tokens), 4))

    with pytest.raises(JaxkvError, match=r"TransposedScorer.score_tokens must return .* \(4, 30\)"):
        create_tiny_lm(kv_budget=16, eviction="transposed").prefix(create_random_tokens(30))
