import numpy as np
import pytest

from jaxkv.comparison.paired_test import Difference
from jaxkv.evaluation.intervals import compute_critical_t


def test_difference_matches_paired_t_test():
    expected = {1: 12.706, 2: 4.303, 9: 2.262, 1000: 1.962}
    assert {degrees: round(compute_critical_t(degrees), 3) for degrees in expected} == expected
    # Pairing detects a consistent difference that is far smaller than the variance between seeds.
    consistent = Difference.from_trials([1.1, 2.11, 3.09], [1.0, 2.0, 3.0])
    assert (consistent.mean, consistent.margin) == pytest.approx((0.1, 4.303 * 0.01 / 3**0.5), rel=1e-3)
    assert (
        consistent.within_noise is False
        and Difference.from_trials([1.1, 1.9, 3.3], [1.0, 2.0, 3.0]).within_noise
    )
    assert Difference.from_trials([2.0, 2.0], [1.5, 1.5]) == Difference(0.5, None, None)


@pytest.mark.parametrize(("seed_count", "comparison_count"), [(3, 1), (3, 3), (5, 11)])
@pytest.mark.parametrize("distribution", ["standard_normal", "standard_exponential"])
def test_identical_variants_are_rarely_called_different(seed_count, comparison_count, distribution):
    """The rate of comparisons with any false verdict is 5% at most, within the simulation's own error."""
    simulation_count = 2000
    losses = getattr(np.random.default_rng(0), distribution)(
        (simulation_count, 1 + comparison_count, seed_count)
    )
    rate = np.mean(
        [
            not all(Difference.from_trials(x, baseline, comparison_count).within_noise for x in others)
            for baseline, *others in losses.tolist()
        ]
    )
    assert 0.01 < rate < 0.05 + 2 * (0.05 * 0.95 / simulation_count) ** 0.5
