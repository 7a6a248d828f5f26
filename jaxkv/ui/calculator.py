"""The calculator tab: a form for `cache_size`."""

import functools

import gradio as gr
from matplotlib.figure import Figure

from jaxkv.config.dtypes import BITS
from jaxkv.config.sources import list_presets
from jaxkv.config.units import format_bytes
from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError
from jaxkv.sizer import DEVICES, CacheSize
from jaxkv.sizer.report import format_title, list_notes, list_report_rows
from jaxkv.sizer.sweep import list_sweep_rows, plot_sweep
from jaxkv.ui import form
from jaxkv.ui.markup import FIGURE_WIDTH, render_paragraph, render_table

_INITIAL_MODEL = "llama-3.1-8b"


def add_calculator_tab(app: gr.Blocks) -> None:
    # `config` mirrors the Model dropdown, and changes in the same update as the dimension fields. So a report
    # never combines one model with the dimensions of another.
    fields: dict[str, gr.Dropdown | gr.Textbox] = {"config": gr.Textbox(_INITIAL_MODEL, visible="hidden")}
    model_properties = _get_model_properties(_INITIAL_MODEL)

    def add_textbox(name: str, value: str = "", placeholder: str = "") -> None:
        label = form.LABELS[name]
        fields[name] = gr.Textbox(value, label=label, placeholder=placeholder, max_lines=1, min_width=120)

    def create_dropdown(
        name: str, choices: list[str], value: str = form.DEFAULT_DTYPE, info: str | None = None
    ) -> gr.Dropdown:
        label = form.LABELS[name]
        return gr.Dropdown(
            choices, value=value, label=label, info=info, allow_custom_value=True, min_width=120
        )

    with gr.Row():
        with gr.Column(scale=1, min_width=330):
            model = create_dropdown(
                "config",
                [*list_presets(), form.NO_MODEL],
                value=_INITIAL_MODEL,
                info="Or type a Hub id or a path, and press Enter",
            )
            with gr.Row():
                add_textbox("context", value="32k", placeholder="the maximum")
                add_textbox("batch", value="1")
            with gr.Row():
                fields["kv_dtype"] = create_dropdown("kv_dtype", [form.DEFAULT_DTYPE, *BITS, "int8/int4"])
                fields["dtype"] = create_dropdown("dtype", [form.DEFAULT_DTYPE, *form.WEIGHT_DTYPES])
            with gr.Row():
                fields["device"] = create_dropdown("device", [form.NO_DEVICE, *DEVICES], value="h100")
                add_textbox("mesh", placeholder="data=2,model=4")
            with gr.Row():
                for name, properties in model_properties.items():
                    add_textbox(name, **properties)
                add_textbox("kv_budget", placeholder="no eviction")
            reset_button = gr.Button("Reset to the model's values", size="md")
        with gr.Column(scale=3, min_width=310):
            report = gr.HTML(elem_id="report")
            with gr.Row():
                plot = gr.Plot(show_label=False, format="png", elem_id="plot", min_width=310)
                with gr.Column(min_width=440):
                    table = gr.HTML(elem_id="sweep")

    # Without a concurrency limit, a slow Hub request in one browser tab does not block the others.
    add_listener = functools.partial(
        gr.on,
        trigger_mode="always_last",
        concurrency_limit=None,
        show_progress="minimal",
        show_progress_on=report,
        api_visibility="private",
    )
    add_listener(
        [model.change, reset_button.click],
        lambda source: [source, *(gr.update(**x) for x in _get_model_properties(source).values())],
        inputs=model,
        outputs=[fields[name] for name in ("config", *model_properties)],
    )
    add_listener(
        [app.load, *(field.change for field in fields.values())],
        lambda *values: render_calculator(**dict(zip(fields, values, strict=True))),
        inputs=list(fields.values()),
        outputs=[report, plot, table],
    )


def render_calculator(**fields: str | None) -> tuple[str, Figure | None, str]:
    """The report, the plot and the sweep table for the form's `fields`, or only an error message."""
    try:
        size, modifications = form.evaluate_form(fields)
    except (JaxkvError, OSError) as error:
        return render_paragraph(str(error), "error-message"), None, ""
    report = render_paragraph(format_bytes(size.kv_bytes), "total")
    report += render_paragraph(f"{format_title(size)} in {size.kv_dtype}", "caption")
    if modifications:
        report += render_paragraph(f"Modified: {'; '.join(modifications)}.", "modified")
    report_rows = [
        (label, form.replace_parameter_names(text, size.shape)) for label, text in list_report_rows(size)
    ]
    report += render_table(report_rows, "report") + "".join(map(render_paragraph, list_notes(size)))
    header, *rows = list_sweep_rows(size)
    table = render_table(rows, "numbers", header, "Allocated cache by KV heads and dtype, including scales")
    return report, _plot_compact_sweep(size, [row[0] for row in rows]), table


def _get_model_properties(source: str | None) -> dict[str, Table]:
    """The value and the placeholder of each field that describes the model `source`."""
    try:
        shape = form.read_model_shape(source)
    except (JaxkvError, OSError):  # `render_calculator` reports it
        shape = None
    # An empty field means the model's value, so that value is also the placeholder.
    texts = {name: f"{value:,}" if value else "" for name, value in form.get_dimensions(shape).items()}
    weight_placeholder = "computed" if shape and shape.config else "unknown"
    return {
        **{name: {"value": text, "placeholder": text} for name, text in texts.items()},
        **{name: {"value": "", "placeholder": weight_placeholder} for name in form.WEIGHT_FIELDS},
    }


def _plot_compact_sweep(size: CacheSize, labels: list[str]) -> Figure:
    """The sizer's plot at `FIGURE_WIDTH`, with the legend in place of the title, which the report has."""
    figure = plot_sweep(size)
    figure.set_size_inches(FIGURE_WIDTH, 4.4)
    (axes,), (legend,) = figure.axes, figure.legends
    legend.remove()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    axes.set_title("", loc="left")
    axes.set_xticklabels(labels, rotation=40, ha="right", rotation_mode="anchor", fontsize="medium")
    return figure
