"""The outcomes of recall questions, and their accuracy by task, depth and context length."""

import dataclasses
import operator
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.intervals import CONFIDENCE, compute_mean_margin, compute_proportion_interval
from jaxkv.evaluation.recall_tasks import DEPTH_BIN_COUNT
from jaxkv.reporting.tables import format_table


@dataclasses.dataclass(frozen=True)
class Outcome:
    task: str
    context: int
    sample: str  # a hash of the sample's tokens, which the questions on one context share
    depth: float  # the answer's position in the context, from 0 at its start to 1 at its end
    is_correct: bool
    logprob: float  # of the answer


class AccuracyDifference(NamedTuple):
    mean: float
    margin: float | None  # the half-width of the confidence interval; None for a single context


@dataclasses.dataclass(frozen=True, repr=False)
class RecallEvaluation:
    """Each `by_` property maps a key to the `RecallEvaluation` of its questions, so they can be chained."""

    outcomes: tuple[Outcome, ...]

    @property
    def accuracy(self) -> float:
        return statistics.fmean(x.is_correct for x in self.outcomes)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `accuracy`. Questions that share a context are one cluster."""
        return compute_proportion_interval([x.is_correct for x in self.outcomes], self._list_samples())

    @property
    def by_task(self) -> "dict[str, RecallEvaluation]":
        return self._group_outcomes(operator.attrgetter("task"))

    @property
    def by_context(self) -> "dict[int, RecallEvaluation]":
        return self._group_outcomes(operator.attrgetter("context"))

    @property
    def by_depth(self) -> "dict[float, RecallEvaluation]":
        """By the start of each fifth of the context: 0.0, 0.2, 0.4, 0.6 and 0.8."""
        groups = self._group_outcomes(lambda x: int(x.depth * DEPTH_BIN_COUNT) / DEPTH_BIN_COUNT)
        return dict(sorted(groups.items()))

    def compute_difference(self, baseline: "RecallEvaluation") -> AccuracyDifference:
        """This accuracy minus that of `baseline`, paired by question."""
        if self._list_samples() != baseline._list_samples():
            raise JaxkvError(
                "a paired difference needs the same questions: "
                "use the same tokenizer, data, context, tasks, samples, questions and seed"
            )
        pairs = zip(self.outcomes, baseline.outcomes, strict=True)
        differences = [outcome.is_correct - other.is_correct for outcome, other in pairs]
        margin = compute_mean_margin(differences, self._list_samples())
        return AccuracyDifference(statistics.fmean(differences), margin)

    def to_dict(self) -> Table:
        """What `jaxkv eval --task recall --json` prints."""
        groups: Table = {"by_task": self.by_task, "by_context": self.by_context, "by_depth": self.by_depth}
        summaries = {
            name: {str(key): result._summarize_accuracy() for key, result in group.items()}
            for name, group in groups.items()
        }
        return (
            self._summarize_accuracy()
            | summaries
            | {"outcomes": list(map(dataclasses.asdict, self.outcomes))}
        )

    @classmethod
    def from_dict(cls, table: Mapping[str, object]) -> "RecallEvaluation":
        """The inverse of `to_dict`."""
        try:
            return msgspec.convert(table, cls)
        except msgspec.ValidationError as error:
            raise JaxkvError(f"this is not the result of a recall evaluation: {error}") from None

    def __str__(self) -> str:
        """A row for each task and length, and for their totals. The last columns are accuracies by depth."""
        depths, rows = list(self.by_depth), []
        for task, task_result in self._append_total(self.by_task).items():
            for context, result in task_result._append_total(task_result.by_context).items():
                (low, high), by_depth = result.interval, result.by_depth
                summary = len(result.outcomes), f"{result.accuracy:.3f}", f"{low:.3f}-{high:.3f}"
                accuracies = (f"{by_depth[x].accuracy:.2f}" if x in by_depth else "-" for x in depths)
                rows.append([task, context, *summary, *accuracies])
        labels = [f"{100 * x:.0f}-{x + 1 / DEPTH_BIN_COUNT:.0%}" for x in depths]
        header = (
            "task",
            "context",
            "questions",
            "accuracy",
            f"{CONFIDENCE:.0%} interval",
            f"depth {labels[0]}",
        )
        return format_table(rows, [*header, *labels[1:]])

    def __repr__(self) -> str:
        return f"RecallEvaluation(accuracy={self.accuracy:.3f}, questions={len(self.outcomes)})"

    def _list_samples(self) -> list[str]:
        return [x.sample for x in self.outcomes]

    def _summarize_accuracy(self) -> Table:
        return {"accuracy": self.accuracy, "interval": list(self.interval), "questions": len(self.outcomes)}

    def _append_total[Key](self, groups: "dict[Key, RecallEvaluation]") -> "Mapping[str, RecallEvaluation]":
        return {str(key): x for key, x in groups.items()} | ({"all": self} if len(groups) > 1 else {})

    def _group_outcomes[Key](self, get_key: Callable[[Outcome], Key]) -> "dict[Key, RecallEvaluation]":
        groups: dict[Key, list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(get_key(outcome), []).append(outcome)
        return {key: RecallEvaluation(tuple(outcomes)) for key, outcomes in groups.items()}
