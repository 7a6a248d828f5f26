"""Compares variants that are trained from scratch."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from jaxkv.comparison.evaluation_set import EvaluationSet
from jaxkv.comparison.experiments import DERIVABLE_SETTINGS, Experiment
from jaxkv.comparison.measurements import Quality, Trial, Tuning
from jaxkv.comparison.recall import RecallSet
from jaxkv.comparison.store import IDENTITY_FILE, Store
from jaxkv.comparison.variants import Overrides, Variant, create_variant
from jaxkv.config.mesh import MeshLike
from jaxkv.config.training import parse_train_config, split_overrides
from jaxkv.config.validation import Table, to_table
from jaxkv.data.reader import Data
from jaxkv.errors import DivergenceError, JaxkvError
from jaxkv.training.api import RUNS_DIRECTORY
from jaxkv.training.job import ConfigLike, TrainingJob, prepare_job, read_config_tables
from jaxkv.training.metrics import get_curve
from jaxkv.training.resuming import find_default_directory, match_stored_run
from jaxkv.training.run import TrainResult, run_job

_OPTIMIZER_FIELDS = (
    *("optimizer", "learning_rate", "warmup", "decay", "weight_decay", "clip"),
    *("steps", "batch", "precision", "seed"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingExperiment(Experiment):
    """Trains each variant with each seed. Variants that differ only in their load options share runs."""

    job: TrainingJob
    seed_count: int
    evaluation_set: EvaluationSet
    mesh: MeshLike = None
    epochs: float | None = None  # if set, `job` has the equivalent steps at the shared batch size
    tuning_set: EvaluationSet | None = None  # on which one of `learning_rates` is chosen

    trial_unit = recall_unit = "seed"

    @property
    def identity(self) -> Table:
        return self.job.identity

    def describe_optimizer(self, variants: Sequence[Variant]) -> Table:
        table = to_table(self.job.train) | ({"learning_rate": self.learning_rates} if self.tuning_set else {})
        return {name: table[name] for name in _OPTIMIZER_FIELDS}

    def describe_loss(self) -> str:
        tuning = (
            " Each variant's learning rate is its best with the first seed, on the first half of the "
            "held-out data. Losses are on the second half."
        )
        return (
            "Trained from scratch. A seed gives every variant the same data order, and the same "
            "initialization wherever shapes match."
            + (tuning if self.tuning_set else " Losses are on held-out data.")
        )

    def create_variant(self, overrides: Overrides) -> Variant:
        variant = create_variant(self.config, overrides, self.derived_settings)
        settings = variant.train_overrides
        parse_train_config({}, settings)  # raises if both steps and epochs are set
        if self.epochs and "batch" in settings and "steps" not in settings:
            variant = dataclasses.replace(variant, train_overrides={"epochs": self.epochs} | settings)
        self.create_job(variant, self.seed_count - 1)  # validates the training settings
        return variant

    def create_job(self, variant: Variant, seed_offset: int) -> TrainingJob:
        overrides: Table = dict.fromkeys(self.derived_settings & {"learning_rate"}) | variant.train_overrides
        config, train = variant.config, dataclasses.replace(self.job.train, **overrides)
        train = dataclasses.replace(train, seed=train.seed + seed_offset).resolve_defaults(config, False)
        kv_head_counts = sorted({spec.num_kv_heads for spec in config.layer_specs}, reverse=True)
        name = f"kv{'-'.join(map(str, kv_head_counts))}-seed{train.seed}"
        return dataclasses.replace(self.job, name=name, config=config, train=train)

    def match_stored_comparison(self, variants: Sequence[Variant], directory: Path | None) -> Self:
        def get_name(job: TrainingJob) -> str:
            return dataclasses.replace(self, job=job).get_directory_name(variants)

        if directory is None:
            job, _ = find_default_directory(self.job, RUNS_DIRECTORY, IDENTITY_FILE, get_name)
        else:
            job = match_stored_run(self.job, directory / IDENTITY_FILE)
        return dataclasses.replace(self, job=job)

    def measure_quality(self, variant: Variant, store: Store) -> Quality:
        tuning = None
        if self.tuning_set and "learning_rate" not in variant.train_overrides:
            tuning = self._tune_learning_rate(variant, store)
            variant = _with_learning_rate(variant, tuning.best)
        jobs = [self.create_job(variant, index) for index in range(self.seed_count)]
        conditions = [self.prompt_tokens, bool(self.tuning_set)]
        trials = store.read_or_measure(
            "trials",
            Trial,
            variant,
            [self.seed_count, *conditions] if any(conditions) else self.seed_count,
            lambda: [self._run_trial(job, variant, self.evaluation_set, store) for job in jobs],
        )
        recall = self.recall_set
        accuracies = [self._measure_recall(job, variant, recall, store) for job in jobs] if recall else []
        directories = [store.locate_run(job.directory_name) for job in jobs]
        return Quality(trials, accuracies, directories, jobs[0].train.learning_rate, tuning)

    def _tune_learning_rate(self, variant: Variant, store: Store) -> Tuning:
        def measure_loss(learning_rate: float) -> float | None:
            candidate = _with_learning_rate(variant, learning_rate)

            def run_trial() -> list[float]:
                assert self.tuning_set is not None
                try:
                    return [
                        self._run_trial(self.create_job(candidate, 0), variant, self.tuning_set, store).loss
                    ]
                except DivergenceError:
                    return []

            return next(
                iter(store.read_or_measure("tuning", float, candidate, self.prompt_tokens, run_trial)), None
            )

        losses = list(map(measure_loss, self.learning_rates))
        if all(loss is None for loss in losses):
            raise JaxkvError(f"{variant.name} diverges at every learning_rate: add a lower one")
        return Tuning(list(self.learning_rates), losses)

    def _train(self, job: TrainingJob, store: Store) -> TrainResult:
        return run_job(job, store.locate_run(job.directory_name), self.mesh, progress=self.progress)

    def _run_trial(self, job: TrainingJob, variant: Variant, sequences: EvaluationSet, store: Store) -> Trial:
        result = self._train(job, store)
        loss, metrics = result.val_loss, result.metrics()
        if variant.kv_dtype or self.prompt_tokens or self.tuning_set:  # the run's own loss does not apply
            lm = result.load(**variant.load_options)
            loss = float(sequences.compute_losses(lm, self.prompt_tokens, progress=False).mean())
        return Trial(loss, result.epochs, {name: get_curve(metrics, name) for name in ("loss", "val_loss")})

    def _measure_recall(self, job: TrainingJob, variant: Variant, recall: RecallSet, store: Store) -> float:
        def measure_accuracies() -> list[float]:
            return recall.measure_accuracies(self._train(job, store).load(**variant.load_options), False)

        key = [recall.key, job.train.seed]
        return statistics.fmean(store.read_or_measure("recall", float, variant, key, measure_accuracies))


def create_training_experiment(
    config: ConfigLike,
    data: Data | None,
    seed_count: int,
    settings: Table,
    learning_rates: Sequence[float] = (),
    progress: bool = False,
) -> TrainingExperiment:
    overrides = dict(settings)
    mesh, val_data = overrides.pop("mesh", None), overrides.pop("val_data", None)
    job = prepare_job(config, data, val_data=val_data, **overrides)
    tables, (model_overrides, train_overrides) = read_config_tables(config), split_overrides(overrides)
    sequences, tuning_set = EvaluationSet.from_dataset(job.corpus.val, job.train.val_sequence_count), None
    if learning_rates:
        if len(sequences) < 2:
            raise JaxkvError("several learning rates need two validation sequences or more: use more data")
        tuning_set, sequences = sequences[: len(sequences) // 2], sequences[len(sequences) // 2 :]
    return TrainingExperiment(
        name=job.name,
        config=job.config,
        context=min(job.train.sequence_length, int(sequences.lengths.max())),  # lines may all be shorter
        derived_settings=DERIVABLE_SETTINGS.difference(*tables.values(), model_overrides, train_overrides),
        tokenizer=job.corpus.tokenizer,
        tokenizer_source=job.train.tokenizer or "",
        synthetic_data=job.train.synthetic_data,
        evaluation_set=sequences,
        progress=progress,
        job=job,
        seed_count=seed_count,
        mesh=mesh,
        epochs=parse_train_config(tables["train"], train_overrides).epochs,
        learning_rates=learning_rates,
        tuning_set=tuning_set,
    )


def _with_learning_rate(variant: Variant, learning_rate: float) -> Variant:
    return dataclasses.replace(
        variant, train_overrides=variant.train_overrides | {"learning_rate": learning_rate}
    )
