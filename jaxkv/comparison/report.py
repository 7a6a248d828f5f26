"""Writes a comparison as JSON, CSV, LaTeX, plots and one self-contained HTML report."""

import base64
from importlib import resources

import jinja2

from jaxkv.comparison.exports import describe_columns, format_csv, format_latex
from jaxkv.comparison.plots import plot_comparison, plot_pareto_fronts
from jaxkv.comparison.results import REPORT_FILE, Comparison
from jaxkv.comparison.summary import format_metrics, format_projections
from jaxkv.comparison.variants import format_settings, format_value
from jaxkv.reporting.plotting import save_figure
from jaxkv.storage.files import stage_directory
from jaxkv.storage.records import write_record

# The report shows these fields of the model's config, and results.json has all.
_SHAPE_FIELDS = ("num_layers", "hidden_size", "num_heads", "vocab_size", "positions", "dtype")


def write_reports(comparison: Comparison) -> None:
    figures = {"plots": plot_comparison(comparison)}
    if comparison.pareto_fronts:
        figures["pareto"] = plot_pareto_fronts(comparison)
    with stage_directory(comparison.folder, REPORT_FILE) as staging:
        write_record(staging / "results.json", comparison.as_dict())
        for name, figure in figures.items():
            for extension in ("png", "pdf", "svg"):
                save_figure(figure, staging / f"{name}.{extension}")
                figure.set_layout_engine("none")  # the first format's layout serves the others
        texts = {
            "results.csv": format_csv(comparison),
            "table.tex": format_latex(comparison),
            REPORT_FILE: _render_html(comparison, (staging / "plots.svg").read_bytes()),
        }
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8", newline="")


def _render_html(comparison: Comparison, plots_svg: bytes) -> str:
    template = resources.files(__package__).joinpath(REPORT_FILE).read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        comparison=comparison,
        rows=list(map(format_metrics, comparison.variants)),
        caption=describe_columns(comparison),
        projection_rows=list(map(format_projections, comparison.variants)),
        shape={name: comparison.setup.model[name] for name in _SHAPE_FIELDS},
        format_value=format_value,
        format_settings=format_settings,
        plots=base64.b64encode(plots_svg).decode(),
    )
