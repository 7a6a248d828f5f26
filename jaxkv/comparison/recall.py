"""The recall questions that every variant of a comparison is asked."""

import dataclasses
import functools
import statistics

from jaxkv.evaluation.recall import score_sample
from jaxkv.evaluation.recall_tasks import RecallTask, Sample
from jaxkv.lm import LM
from jaxkv.reporting.progress import ProgressBar
from jaxkv.storage.hashing import hash_json


@dataclasses.dataclass(frozen=True)
class RecallSet:
    task: RecallTask
    context: int
    samples: list[Sample]

    @functools.cached_property
    def key(self) -> str:
        """Identifies the questions in a stored comparison."""
        return hash_json(self.samples)

    def describe(self) -> str:
        return (
            f"Recall is the accuracy on {sum(len(x.questions) for x in self.samples):,} questions of the "
            f"{self.task} task, in {len(self.samples):,} contexts, each cached before its questions are seen."
        )

    def measure_accuracies(self, lm: LM, progress: bool) -> list[float]:
        """The accuracy on each sample."""
        accuracies = []
        with ProgressBar("measuring recall", len(self.samples), visible=progress) as bar:
            for sample in self.samples:
                outcomes = score_sample(lm, self.task, self.context, sample)
                accuracies.append(statistics.fmean(outcome.is_correct for outcome in outcomes))
                bar.update(len(accuracies), f"accuracy {statistics.fmean(accuracies):.3f}")
        return accuracies
