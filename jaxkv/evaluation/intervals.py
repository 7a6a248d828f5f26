"""Confidence intervals, for observations that may be correlated within clusters."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95


def compute_critical_t(degrees_of_freedom: int, confidence: float = CONFIDENCE) -> float:
    """The two-sided critical value of Student's t distribution."""
    # With t = sqrt(df) * tan(angle), the density of the angle is proportional to cos(angle) ** (df - 1).
    edges = np.linspace(0, np.pi / 2, 2**16)
    cumulative = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    angle = np.interp(confidence, cumulative / cumulative[-1], edges[1:])
    return float(degrees_of_freedom**0.5 * np.tan(angle))


def compute_proportion_interval(outcomes: Sequence[bool], clusters: Sequence[str]) -> tuple[float, float]:
    """Wilson's score interval, with the effective sample size that the variance between clusters implies."""
    proportion, cluster_count = statistics.fmean(outcomes), len(set(clusters))
    outcome_variance = proportion * (1 - proportion)
    if outcome_variance and 1 < cluster_count < len(outcomes):
        variance = max(_estimate_variance_of_mean(outcomes, clusters), outcome_variance / len(outcomes))
        size, critical = outcome_variance / variance, compute_critical_t(cluster_count - 1)
    else:  # there is no estimate of the correlation within clusters, so each counts as one observation
        size, critical = cluster_count, statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    weight = critical**2 / size
    center, margin = proportion + weight / 2, math.sqrt(weight * outcome_variance + weight**2 / 4)
    low, high = (center - margin) / (1 + weight), (center + margin) / (1 + weight)
    return max(0.0, min(low, proportion)), min(1.0, max(high, proportion))  # removes rounding errors


def compute_mean_margin(values: Sequence[float], clusters: Sequence[str]) -> float | None:
    """The half-width of the t interval of the mean of `values`, or None if there is only one cluster."""
    if (cluster_count := len(set(clusters))) < 2:
        return None
    return compute_critical_t(cluster_count - 1) * math.sqrt(_estimate_variance_of_mean(values, clusters))


def _estimate_variance_of_mean(values: Sequence[float], clusters: Sequence[str]) -> float:
    """The cluster-robust (CR1) estimate."""
    residuals = np.subtract(values, statistics.fmean(values))
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], residuals)
    return float(len(sums) / (len(sums) - 1) * (sums**2).sum() / len(values) ** 2)
