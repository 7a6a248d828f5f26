"""What is measured for each variant. Field names are the keys of the stored JSON and the CSV columns."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jaxkv.comparison.paired_test import Difference
from jaxkv.config.validation import Table

type Curves = dict[str, tuple[list[float], list[float]]]  # steps and values, by metric name


@dataclasses.dataclass(frozen=True)
class Trial:
    """One measurement of a variant's loss. Trials of different variants are paired by index."""

    loss: float
    epochs: float | None = None
    curves: Curves | None = None


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A variant's loss on the tuning data at each learning rate."""

    learning_rates: list[float]  # ascending
    losses: list[float | None]  # None if the run diverged

    @property
    def best(self) -> float:
        return min(
            (x, rate) for x, rate in zip(self.losses, self.learning_rates, strict=True) if x is not None
        )[1]

    @property
    def is_at_edge(self) -> bool:
        return self.best in (self.learning_rates[0], self.learning_rates[-1])


@dataclasses.dataclass(frozen=True)
class Quality:
    """What an experiment measures with a variant's weights."""

    trials: list[Trial]
    recalls: list[float]
    model_directories: Sequence[Path] = ()
    learning_rate: float | None = None
    tuning: Tuning | None = None


@dataclasses.dataclass(frozen=True)
class Speed:
    """Decoding throughput at one batch size and context length."""

    batch: int
    context: int
    tokens_per_second: float  # the median of several runs
    tokens_per_second_std: float


@dataclasses.dataclass(frozen=True)
class Projection:
    """A variant's memory at a context at which no loss was measured."""

    context: int
    cache_bytes: int
    largest_batch: int


@dataclasses.dataclass(frozen=True)
class VariantResult:
    """The loss, recall, memory and speed of one variant, at `Comparison.context`."""

    name: str
    settings: str  # its overrides, with any value that was matched to a byte budget
    kv_heads: int | tuple[int, ...]  # one count, or one per layer
    head_dim: int
    attention: str  # see `describe_attention`
    kv_dtype: str
    window: int | None
    kv_budget: int | None
    eviction: str | None
    mlp_size: int
    parameters: int
    parameter_mismatch: float  # relative to the baseline's parameter count
    learning_rate: float | None
    tuning: Tuning | None
    epochs: float | None

    val_loss: float | None  # the mean of `losses`
    val_loss_std: float | None  # over seeds
    losses: list[float]  # one per trial
    difference: Difference | None  # from the baseline
    recall: float | None  # the mean of `recalls`
    recall_std: float | None  # over seeds
    recalls: list[float]  # the accuracy with each seed, or for a finished model on each context
    recall_difference: Difference | None

    cache_bytes: int  # allocated for one sequence, with quantization scales, windows and slot positions
    cache_budget: int | None  # the bytes that it was matched to
    bytes_per_token: int  # without scales. With a `kv_budget`, the mean over the context
    largest_batch: int  # that fits on `Comparison.device`
    projections: list[Projection]
    speeds: list[Speed]  # batch size 1, the large batch, and then the large batch at each projection

    curves: list[Curves]  # one per seed
    model_directories: list[str]  # of its training runs, or of its converted model
    config: Table  # the whole `ModelConfig`
