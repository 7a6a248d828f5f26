import csv
import dataclasses
import itertools

import pytest

import jaxkv
from jaxkv.comparison import analysis, plots
from jaxkv.comparison.exports import format_latex
from jaxkv.comparison.measurements import Quality, Trial
from jaxkv.comparison.training_experiment import TrainingExperiment

NAMES = ["=1+1", "_a$b$ & 50%", "<b>[x]", *(f"a long name for variant {index} " * 2 for index in range(9))]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Twelve variants with mocked measurements. Only the window affects them."""

    def measure_quality(experiment, variant, store):
        recall = (variant.config.window or 32) / 32
        return Quality([Trial(1 - recall + noise) for noise in (0, 0.01, 0.03)], [recall] * 3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingExperiment, "measure_quality", measure_quality)
        options = {"kv_heads": [8, 4, 2, 1], "window": [0, 16, 4], "names": NAMES, "speed": False}
        return jaxkv.compare(out=tmp_path_factory.mktemp("comparison"), **options)


def test_pareto_fronts_hold_the_undominated_variants(comparison):
    names = [variant.name for variant in comparison.variants]
    assert comparison.pareto_fronts == dict.fromkeys(("loss", "recall"), names[:-4:-1])


def test_intervals_allow_for_the_number_of_variants(comparison):
    baseline = comparison.variants[0]
    variants = [baseline, *[dataclasses.replace(baseline, losses=[1.0, 2.01, 3.03])] * 10]
    # Student's t with two degrees of freedom, at 5% / 10.
    assert analysis.compare_with_baseline(variants, baseline)[1].difference.margin == pytest.approx(
        14.089 / 3**0.5, 1e-4
    )


def test_legend_is_inside_the_figure_and_below_the_panels(comparison):
    figure = plots.plot_pareto_fronts(comparison)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    extent = legend.get_window_extent()
    assert len(legend.get_texts()) == 12 and all(itertools.starmap(figure.bbox.contains, extent.corners()))
    assert all(
        extent.y1 <= axes.get_tightbbox().y0 and axes.bbox.height > 2 * figure.dpi for axes in figure.axes
    )


def test_variants_with_equal_bytes_and_values_do_not_overlap(comparison):
    first, *_, last = comparison.variants
    variants = [first, dataclasses.replace(first, name="copy"), last]
    figure = plots.plot_pareto_fronts(
        dataclasses.replace(comparison, variants=variants, pareto_fronts={"loss": [last.name]})
    )
    figure.draw_without_rendering()
    (axes,) = figure.axes
    left, right, other = (line for line in axes.lines if line.zorder == 3)
    left_x, right_x = (axes.transData.transform(line.get_xydata())[0, 0] for line in (left, right))
    assert right_x - left_x > left.get_markersize() * figure.dpi / 72
    assert left.get_xdata() * right.get_xdata() == pytest.approx(first.cache_bytes**2)
    assert other.get_xdata() == last.cache_bytes


@pytest.mark.parametrize("name", ["plots.pdf", "pareto.pdf"])
def test_pdf_has_truetype_fonts(comparison, name):
    contents = (comparison.folder / name).read_bytes()
    assert b"/FontFile2" in contents and b"/Type3" not in contents


def test_names_stay_text_in_every_format(comparison):
    with (comparison.folder / "results.csv").open(encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)][:3] == ["'=1+1", *NAMES[1:3]]
    assert "<b>" not in (comparison.folder / "report.html").read_text(encoding="utf-8")
    table = format_latex(comparison)
    assert r"{\_a\$b\$ \& 50\%} & " in table and r"{\textless{}b\textgreater{}[x]} & " in table
    assert r"+0.5000 $\pm$ 0.0000 & 0.500 $\pm$ 0.000 & $-$0.500" in table and table.isascii()
