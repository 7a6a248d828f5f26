"""Turns measurements into results: differences from the baseline, Pareto fronts and findings."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import cast

from jaxkv.comparison.experiments import Experiment
from jaxkv.comparison.measurements import Projection, Quality, Speed, VariantResult
from jaxkv.comparison.paired_test import MIN_TRIALS, Difference
from jaxkv.comparison.variants import Variant, describe_attention, format_settings
from jaxkv.config.units import format_count
from jaxkv.config.validation import to_table
from jaxkv.sizer import Device

_BUDGET_TOLERANCE = 0.02
_MIN_USEFUL_RECALL = 0.05


def summarize_variant(
    experiment: Experiment,
    variant: Variant,
    quality: Quality,
    speeds: list[Speed],
    projected_contexts: Sequence[int],
    device: Device,
) -> VariantResult:
    """The result without what refers to the baseline, which `compare_with_baseline` adds."""

    def summarize(values: list[float]) -> tuple[float | None, float | None]:
        has_seeds = experiment.trial_unit == "seed" and len(values) > 1
        return statistics.fmean(values) if values else None, statistics.stdev(values) if has_seeds else None

    config, losses, context = variant.config, [trial.loss for trial in quality.trials], experiment.context
    (val_loss, val_loss_std), (recall, recall_std) = summarize(losses), summarize(quality.recalls)
    size = variant.get_cache_size(context)
    projected_sizes = {x: variant.get_cache_size(x) for x in projected_contexts}
    return VariantResult(
        name=variant.name,
        settings=format_settings(variant.overrides),
        kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        attention=describe_attention(config),
        kv_dtype=size.kv_dtype,
        window=config.window,
        kv_budget=variant.kv_budget,
        eviction=variant.eviction,
        mlp_size=config.mlp_size,
        parameters=config.parameters,
        parameter_mismatch=0.0,
        learning_rate=quality.learning_rate,
        tuning=quality.tuning,
        epochs=quality.trials[0].epochs if quality.trials else None,
        val_loss=val_loss,
        val_loss_std=val_loss_std,
        losses=losses,
        difference=None,
        recall=recall,
        recall_std=recall_std,
        recalls=quality.recalls,
        recall_difference=None,
        cache_bytes=size.allocated_bytes,
        cache_budget=cast(int | None, variant.overrides.get("cache_bytes")),
        bytes_per_token=size.kv_bytes // context if variant.kv_budget else size.bytes_per_token,
        largest_batch=size.fit_on(device).largest_batch,
        projections=[
            Projection(length, x.allocated_bytes, x.fit_on(device).largest_batch)
            for length, x in projected_sizes.items()
        ],
        speeds=speeds,
        curves=[trial.curves for trial in quality.trials if trial.curves],
        model_directories=list(map(str, quality.model_directories)),
        config=to_table(config),
    )


def compare_with_baseline(results: Sequence[VariantResult], baseline: VariantResult) -> list[VariantResult]:
    def compute_difference(values: list[float], baseline_values: list[float]) -> Difference | None:
        return Difference.from_trials(values, baseline_values, len(results) - 1) if values else None

    return [
        result
        if result is baseline
        else dataclasses.replace(
            result,
            parameter_mismatch=result.parameters / baseline.parameters - 1,
            difference=compute_difference(result.losses, baseline.losses),
            recall_difference=compute_difference(result.recalls, baseline.recalls),
        )
        for result in results
    ]


def find_pareto_fronts(results: Sequence[VariantResult]) -> dict[str, list[str]]:
    """For each measured metric, the variants that no other dominates in bytes and in that metric's mean."""
    points = {
        "loss": {x.name: (x.cache_bytes, x.val_loss) for x in results if x.val_loss is not None},
        "recall": {x.name: (x.cache_bytes, -x.recall) for x in results if x.recall is not None},
    }
    return {
        metric: [
            name
            for name, point in sorted(costs.items(), key=lambda item: item[1])
            if not any(other < point and other[1] <= point[1] for other in costs.values())
        ]
        for metric, costs in points.items()
        if costs
    }


def list_findings(
    experiment: Experiment, results: Sequence[VariantResult], baseline: VariantResult
) -> list[str]:
    """How each variant compares with the baseline, and then any warnings."""
    findings = []
    for result in (x for x in results if x is not baseline):
        ratios = [f"{result.cache_bytes / baseline.cache_bytes:.3g}x the cache"]
        if result.speeds:
            ratios.append(
                f"{result.speeds[1].tokens_per_second / baseline.speeds[1].tokens_per_second:.2f}x the speed"
            )
        finding = f"{result.name} has {' and '.join(ratios)} of {baseline.name}."
        finding += _describe_difference("loss", result.difference, len(result.losses), experiment.trial_unit)
        finding += _describe_difference(
            "recall", result.recall_difference, len(result.recalls), experiment.recall_unit
        )
        findings.append(finding)
    findings += [
        f"Warning: {warning}" for result in results for warning in _list_warnings(experiment, result)
    ]
    if all(x.recall is not None and x.recall < _MIN_USEFUL_RECALL for x in results):
        findings.append("Warning: no variant has learned the recall task, so recall cannot separate them.")
    return findings


def _describe_difference(metric: str, difference: Difference | None, trial_count: int, unit: str) -> str:
    if difference is None:
        return ""
    trials = format_count(trial_count, unit)
    if difference.mean == 0:
        return f" Its {metric} is the same over {trials}."
    verdict = {
        True: f"within noise over {trials}",
        False: f"beyond noise over {trials}",
        None: f"with no verdict from {trials}: that needs {MIN_TRIALS}",
    }[difference.within_noise]
    direction = "higher" if difference.mean >= 0 else "lower"
    return f" Its {metric} is {abs(difference.mean):.4f} {direction}, {verdict}."


def _list_warnings(experiment: Experiment, result: VariantResult) -> Iterator[str]:
    if (tuning := result.tuning) and tuning.is_at_edge:
        direction = "lower" if tuning.best == tuning.learning_rates[0] else "higher"
        yield (
            f"the best learning rate of {result.name}, {tuning.best:g}, is at the edge of the grid. "
            f"Add a {direction} one."
        )
    if (
        result.cache_budget
        and abs(mismatch := result.cache_bytes / result.cache_budget - 1) > _BUDGET_TOLERANCE
    ):
        yield f"{result.name} differs from its budget of {result.cache_budget:,} bytes by {mismatch:+.0%}."
    sequences, window = experiment.evaluation_set, result.window or 0
    longest = max([0, *(projection.context for projection in result.projections)])
    if sequences is not None and sequences.lengths.max() - 1 <= window < max(longest, experiment.context + 1):
        yield (
            f"the window of {result.name} masks no token at a context of {experiment.context:,}, so the "
            f"cost of any saving is unknown. To test it, use a context over {window + 1:,}."
        )
