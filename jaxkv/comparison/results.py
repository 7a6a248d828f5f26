"""The result of `jaxkv.compare`."""

import dataclasses
import html
from pathlib import Path

from jaxkv.comparison.measurements import VariantResult
from jaxkv.comparison.provenance import Setup
from jaxkv.comparison.summary import format_metrics
from jaxkv.config.validation import Table
from jaxkv.reporting.tables import format_table

REPORT_FILE = "report.html"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The results of all variants. Printing it gives a table, and a notebook displays the HTML report."""

    name: str
    method: str  # a description of how loss and recall were measured
    setup: Setup
    context: int  # the tokens per sequence that loss, recall, bytes and speed all refer to
    trial_unit: str  # what differs between a variant's losses: "seed" or "sequence"
    recall_unit: str  # and between its accuracies: "seed" or "context"
    variants: list[VariantResult]
    baseline: str  # a variant's name
    # For "loss" and "recall": the variants that none with as few bytes beats, from the smallest cache.
    pareto_fronts: dict[str, list[str]]
    findings: list[str]
    device: str  # for which `largest_batch` is computed
    machine: dict[str, str]  # the hardware and package versions
    folder: Path  # the output directory

    def __getitem__(self, name: str) -> VariantResult:
        return {variant.name: variant for variant in self.variants}[name]

    def as_dict(self) -> Table:
        """The contents of `results.json`."""
        return dataclasses.asdict(self) | {"folder": str(self.folder)}

    def __repr__(self) -> str:
        rows = [format_metrics(variant) for variant in self.variants]
        table = format_table([list(row.values()) for row in rows], header=list(rows[0]))
        title = f"At a context of {self.context:,} tokens:"
        return "\n".join([title, table, "", *self.findings, f"Report: {self.folder / REPORT_FILE}"])

    def _repr_html_(self) -> str:
        # The iframe isolates the report's CSS from the notebook's.
        document = html.escape((self.folder / REPORT_FILE).read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{document}" style="width: 100%; height: 900px; border: 0"></iframe>'
