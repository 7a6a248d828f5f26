"""The paired t-test between a variant's measurements and those of the baseline."""

import dataclasses
import statistics
from collections.abc import Sequence

from jaxkv.evaluation.intervals import CONFIDENCE, compute_critical_t

MIN_TRIALS = 3  # two trials that agree by chance would give a narrow interval


@dataclasses.dataclass(frozen=True)
class Difference:
    """A variant's loss or recall minus the baseline's, paired by trial."""

    mean: float
    margin: float | None  # the half-width of the confidence interval; None for fewer than three trials
    within_noise: bool | None  # whether the interval contains zero

    @classmethod
    def from_trials(
        cls, values: Sequence[float], baseline_values: Sequence[float], comparison_count: int = 1
    ) -> "Difference":
        """The intervals of `comparison_count` variants hold together at `CONFIDENCE` (Bonferroni)."""
        differences = [value - baseline for value, baseline in zip(values, baseline_values, strict=True)]
        mean, count = statistics.fmean(differences), len(differences)
        if count < MIN_TRIALS:
            return cls(mean, None, None)
        critical = compute_critical_t(count - 1, 1 - (1 - CONFIDENCE) / comparison_count)
        margin = critical * statistics.stdev(differences) / count**0.5
        return cls(mean, margin, abs(mean) <= margin)
