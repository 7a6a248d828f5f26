"""A comparison's results as CSV, and as a LaTeX table."""

import csv
import io

from jaxkv.comparison.paired_test import MIN_TRIALS
from jaxkv.comparison.results import Comparison
from jaxkv.comparison.summary import format_metrics
from jaxkv.comparison.variants import format_value
from jaxkv.evaluation.intervals import CONFIDENCE

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\u00b1": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def format_csv(comparison: Comparison) -> str:
    rows = []
    for variant in comparison.variants:
        row = {
            name: x
            for name, x in vars(variant).items()
            if not isinstance(x, list | dict) and name != "tuning"
        }
        row |= {"kv_heads": format_value(variant.kv_heads), "context": comparison.context}
        # A spreadsheet evaluates a cell that starts like a formula.
        row |= {
            name: f"'{x}" for name, x in row.items() if isinstance(x, str) and x.startswith(_FORMULA_PREFIXES)
        }
        for prefix in ("difference", "recall_difference"):
            difference = row.pop(prefix)
            row |= {
                f"{prefix}_{name}": getattr(difference, name, None)
                for name in ("mean", "margin", "within_noise")
            }
        for projection in variant.projections:
            row[f"projected_cache_bytes_{projection.context}"] = projection.cache_bytes
        for speed in variant.speeds:
            row[f"tokens_per_second_{speed.batch}x{speed.context}"] = speed.tokens_per_second
            row[f"tokens_per_second_std_{speed.batch}x{speed.context}"] = speed.tokens_per_second_std
        if comparison.trial_unit == "seed":
            row |= {f"loss_{index}": loss for index, loss in enumerate(variant.losses)}
            row |= {f"recall_{index}": recall for index, recall in enumerate(variant.recalls)}
        rows.append(row)
    output = io.StringIO()
    writer = csv.DictWriter(output, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def describe_columns(comparison: Comparison) -> str:
    """The caption of the summary table."""
    first = comparison.variants[0]
    sentences = [
        f"All at a context of {comparison.context:,} tokens.",
        "Cache bytes are those allocated for one sequence.",
    ]
    if first.losses:
        spread = (
            ""
            if first.val_loss_std is None
            else f", \u00b1 the standard deviation over {len(first.losses)} seeds"
        )
        units = " or ".join(
            dict.fromkeys([comparison.trial_unit, *[comparison.recall_unit] * bool(first.recalls)])
        )
        intervals = (
            f", \u00b1 intervals that hold for all variants together with {CONFIDENCE:.0%} confidence "
            "(Student's t, Bonferroni)"
            if max(len(first.losses), len(first.recalls)) >= MIN_TRIALS
            else ""
        )
        sentences += [
            f"Loss is in {comparison.setup.loss_unit}{spread}.",
            f"Differences from {comparison.baseline} are paired by {units}{intervals}.",
        ]
    if first.speeds:
        sentences.append("Speeds are the median \u00b1 the standard deviation of repeated greedy decoding.")
    return " ".join(sentences)


def format_latex(comparison: Comparison) -> str:
    rows = [format_metrics(variant) for variant in comparison.variants]

    def format_row(name: str, *cells: str) -> str:
        numbers = (cell.translate(_LATEX_ESCAPES).replace("-", "$-$") for cell in cells)
        # The braces keep LaTeX from reading a leading bracket or asterisk as an option of the line break.
        return " & ".join([f"{{{name.translate(_LATEX_ESCAPES)}}}", *numbers]) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{describe_columns(comparison).translate(_LATEX_ESCAPES)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        format_row(*rows[0]),
        r"\midrule",
        *(format_row(*row.values()) for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
