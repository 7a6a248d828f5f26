import numpy as np
import pytest

from jaxkv.evaluation.intervals import compute_mean_margin, compute_proportion_interval


@pytest.mark.parametrize(
    ("correct_count", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_independent_outcomes_give_the_wilson_interval(correct_count, count, expected):
    # The expected values are from Newcombe (1998), Statistics in Medicine 17:857.
    interval = compute_proportion_interval(np.arange(count) < correct_count, list(map(str, range(count))))
    assert interval == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("concentration", [0.1, 3, 1000])
def test_interval_covers_the_accuracy_of_correlated_questions(concentration):
    generator, clusters = np.random.default_rng(0), np.repeat(list("abcdefghij"), 20).tolist()
    probabilities = generator.beta(0.8 * concentration, 0.2 * concentration, (200, 10)).repeat(20, 1)
    trials = generator.random(probabilities.shape) < probabilities
    lows, highs = np.transpose([compute_proportion_interval(x.tolist(), clusters) for x in trials])
    assert ((lows <= 0.8) & (highs >= 0.8)).mean() > 0.9
    assert (highs - lows).mean() < (0.16 if concentration == 1000 else 0.6)


def test_margin_of_equal_clusters_is_the_t_interval_of_their_means():
    # The cluster means are 1, 0.5 and 0, with a standard deviation of 0.5. The critical t is 4.303.
    margin = compute_mean_margin([1, 1, 1, 0, 0, 0], list("aabbcc"))
    assert margin == pytest.approx(4.303 * 0.5 / 3**0.5, abs=1e-3)
    assert compute_mean_margin([1, 0], list("aa")) is None
