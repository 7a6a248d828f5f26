"""Measures every variant of an experiment, or reads what is stored, and writes the reports."""

import dataclasses
import functools
from pathlib import Path

from jaxkv.comparison import analysis
from jaxkv.comparison.experiments import Experiment
from jaxkv.comparison.measurements import Speed
from jaxkv.comparison.provenance import Setup, describe_machine
from jaxkv.comparison.report import write_reports
from jaxkv.comparison.results import Comparison
from jaxkv.comparison.speed import measure_speeds
from jaxkv.comparison.store import Store, open_store
from jaxkv.comparison.variants import Variant
from jaxkv.reporting.logs import logger
from jaxkv.sizer import Device
from jaxkv.training.api import RUNS_DIRECTORY


@dataclasses.dataclass(frozen=True)
class ComparisonRunner:
    experiment: Experiment
    variants: list[Variant]
    baseline_index: int
    projected_contexts: list[int]
    speed_batch: int | None  # None if speed is not measured
    device: Device

    def run(self, directory: Path | None, setup: Setup) -> Comparison:
        """`directory` defaults to one under `runs/`."""
        experiment, is_default = self.experiment, directory is None
        directory = directory or RUNS_DIRECTORY / experiment.get_directory_name(self.variants)
        with open_store(directory, experiment.identity, is_default) as store:
            qualities = []
            for number, variant in enumerate(self.variants, 1):
                if experiment.progress and experiment.evaluation_set:
                    logger.info(f"variant {number} of {len(self.variants)}: {variant.name}")
                qualities.append(experiment.measure_quality(variant, store))
            results = [
                analysis.summarize_variant(experiment, *measured, self.projected_contexts, self.device)
                for measured in zip(self.variants, qualities, self._measure_speeds(store), strict=True)
            ]
            baseline = results[self.baseline_index]
            results = analysis.compare_with_baseline(results, baseline)
            comparison = Comparison(
                name=experiment.name,
                method=experiment.describe_method(),
                setup=setup,
                context=experiment.context,
                trial_unit=experiment.trial_unit,
                recall_unit=experiment.recall_unit,
                variants=results,
                baseline=baseline.name,
                pareto_fronts=analysis.find_pareto_fronts(results),
                findings=analysis.list_findings(experiment, results, baseline),
                device=self.device.name,
                machine=describe_machine(),
                folder=directory,
            )
            write_reports(comparison)
        return comparison

    def _measure_speeds(self, store: Store) -> list[list[Speed]]:
        if (batch_size := self.speed_batch) is None:
            return [[] for _ in self.variants]
        contexts = [self.experiment.context, *self.projected_contexts]
        key = {"contexts": contexts, "batch": batch_size, "machine": describe_machine()}
        measure = functools.partial(
            measure_speeds, contexts=contexts, batch_size=batch_size, progress=self.experiment.progress
        )
        return [
            store.read_or_measure("speeds", Speed, x, key, functools.partial(measure, x))
            for x in self.variants
        ]
