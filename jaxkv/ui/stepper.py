"""The token-by-token tab, which steps through a `Walkthrough`."""

import dataclasses
import functools
import os
import threading
import typing
from collections.abc import Callable, Iterator

import gradio as gr
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxkv.config.sources import Source
from jaxkv.config.units import format_bytes, format_count
from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError
from jaxkv.reporting.plotting import create_figure, set_title
from jaxkv.ui.markup import FIGURE_WIDTH, render_chips, render_paragraph, render_table
from jaxkv.ui.token_labels import format_token

if typing.TYPE_CHECKING:
    from jaxkv.lm import LM
    from jaxkv.ui.walkthrough import StepResult, Walkthrough

type Views = tuple[str, Figure | None, Figure | None, str]  # the tokens, the two plots and the cost tables


@dataclasses.dataclass
class _Session:
    """The state of one browser tab."""

    walkthrough: "Walkthrough | None" = None
    is_running: bool = False  # set by "Run to the end", and cleared by "Stop"


def add_stepper_tab(model: "Source | LM") -> None:
    """Add the tab's components. JAX is imported on the first click, so the calculator runs without it."""
    # All sessions share the model. The lock is held for one step, so their runs interleave.
    model_lock = threading.Lock()

    @functools.cache
    def load_model() -> "LM":
        from jaxkv.loading import load

        return load(model) if isinstance(model, str | os.PathLike) else model

    def run_step(session: _Session, prompt: str, restart: bool = False) -> Views:
        from jaxkv.ui.walkthrough import Walkthrough

        with model_lock:
            try:
                if restart or session.walkthrough is None or session.walkthrough.prompt != prompt:
                    session.walkthrough = Walkthrough(load_model(), prompt)
                session.walkthrough.advance()
                return render_walkthrough(session.walkthrough)
            except (JaxkvError, OSError) as error:
                session.walkthrough = None
                return render_paragraph(str(error), "error-message"), None, None, ""

    def run_to_end(session: _Session, prompt: str) -> Iterator[Views]:
        # Gradio's `cancels` would discard the step in progress, and leave the page one step behind the cache.
        while True:
            yield run_step(session, prompt)
            if not session.is_running or session.walkthrough is None or session.walkthrough.is_finished:
                return

    def set_running(is_running: bool, session: _Session) -> list[gr.Button]:
        """Set the session's flag, and return the updates for `buttons`. A run enables only the last, Stop."""
        session.is_running = is_running
        return [gr.Button(interactive=(button is stop_button) == is_running) for button in buttons]

    def request_stop(session: _Session) -> None:
        session.is_running = False

    prompt = gr.Textbox(
        "The capital of France is",
        label=f"Prompt for {model}" if isinstance(model, str | os.PathLike) else "Prompt",
        info="The first steps load and compile the model.",
    )
    with gr.Row(equal_height=True):
        next_button = gr.Button("Next token", variant="primary", size="md", min_width=130)
        restart_button = gr.Button("Restart", size="md", min_width=130)
        run_button = gr.Button("Run to the end", size="md", min_width=130)
        stop_button = gr.Button("Stop", interactive=False, size="md", min_width=130)
    buttons = [next_button, restart_button, run_button, stop_button]
    text = gr.HTML(elem_id="text")
    with gr.Row():
        plots = [gr.Plot(show_label=False, format="png", min_width=310) for _ in range(2)]
    views = [text, *plots, gr.HTML(elem_id="cost")]
    state = gr.State(_Session())

    options: Table = {"concurrency_limit": None, "show_progress": "minimal", "api_visibility": "private"}
    next_button.click(run_step, [state, prompt], views, **options)
    restart_button.click(functools.partial(run_step, restart=True), [state, prompt], views, **options)
    (
        run_button.click(functools.partial(set_running, True), state, buttons, **options)
        .then(run_to_end, [state, prompt], views, **options)
        .then(functools.partial(set_running, False), state, buttons, **options)
    )
    stop_button.click(request_stop, state, **options)


def render_walkthrough(walkthrough: "Walkthrough") -> Views:
    return (
        _render_tokens(walkthrough),
        _plot_key_norms(walkthrough),
        _plot_processed_tokens(walkthrough),
        _render_cost_tables(walkthrough),
    )


def _render_tokens(walkthrough: "Walkthrough") -> str:
    tokenizer, layout = walkthrough.lm.tokenizer, walkthrough.cache.layout
    query_length = walkthrough.cached_steps[-1].query_length
    css_classes = ["cached"] * (walkthrough.cached_length - query_length)
    css_classes += ["input"] * query_length + ["generated"]
    texts = [format_token(tokenizer, token) for token in walkthrough.tokens]
    legend = [("read from the cache", "cached"), ("input of this step", "input"), ("generated", "generated")]
    status = (
        f"Step {len(walkthrough.cached_steps)}: the cache holds {walkthrough.cached_length} of "
        f"{format_count(layout.context, 'token')}, in {format_bytes(layout.nbytes)}."
    )
    return (
        render_chips(zip(texts, css_classes, strict=True), "tokens")
        + render_chips(legend, "legend")
        + render_paragraph(status + (" Finished." if walkthrough.is_finished else ""), "caption")
    )


def _plot_key_norms(walkthrough: "Walkthrough") -> Figure:
    config = walkthrough.lm.config
    vector_name = "Latent" if config.kv_lora_rank else "Key"
    figure, axes = _create_plot(f"{vector_name} norms: darker is larger, gray is empty")
    norms = walkthrough.key_norms
    relative_norms = norms / np.nanmax(norms, axis=1, keepdims=True).clip(1e-30)
    colormap = colormaps["Blues"].with_extremes(bad="#ededed")
    edge_color = "white" if walkthrough.capacity <= 64 else "none"  # edges would cover narrower cells
    axes.pcolormesh(relative_norms, cmap=colormap, vmin=0, vmax=1.1, edgecolors=edge_color, linewidth=0.2)
    layer_label = "Attention layer" if config.deltanet_layers else "Layer"
    axes.set(
        xlabel="Cache slot", ylabel=f"Group of {config.kv_share} layers" if config.kv_share else layer_label
    )
    axes.grid(False)
    return figure


def _plot_processed_tokens(walkthrough: "Walkthrough") -> Figure:
    figure, axes = _create_plot("Cumulative tokens processed")
    for label, steps in (("cached", walkthrough.cached_steps), ("uncached", walkthrough.uncached_steps)):
        axes.plot(np.cumsum([0, *(step.query_length for step in steps)]), marker=".", label=label)
    axes.set(xlabel="Step", xlim=(0, walkthrough.capacity - walkthrough.prompt_length), ylim=(0, None))
    axes.legend(frameon=False)
    return figure


def _create_plot(title: str) -> tuple[Figure, Axes]:
    figure, (axes,) = create_figure(size=(FIGURE_WIDTH, 2.8))
    set_title(axes, title)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5]))
    return figure, axes


def _render_cost_tables(walkthrough: "Walkthrough") -> str:
    cached, uncached = walkthrough.cached_steps, walkthrough.uncached_steps
    metrics: dict[str, Callable[[StepResult], float]] = {
        "Tokens processed": lambda step: step.query_length,
        "Attention scores": lambda step: step.score_count,
        "Measured time, ms": lambda step: 1000 * step.seconds,
    }
    tables = ""
    for title, columns in (("This step", (cached[-1:], uncached[-1:])), ("All steps", (cached, uncached))):
        rows = [
            [label, *(f"{sum(map(get_metric, steps)):,.0f}" for steps in columns)]
            for label, get_metric in metrics.items()
        ]
        tables += render_table(rows, "numbers", ["", "Cached", "Uncached"], title)
    match_count = sum(first.token == second.token for first, second in zip(cached, uncached, strict=True))
    agreement = (
        f"Cached and uncached decoding selected the same token in {match_count} of "
        f"{format_count(len(cached), 'step')}."
    )
    if match_count < len(cached):
        agreement += f" Rounding in {walkthrough.cache.layout.key_dtype} can reorder nearly equal logits."
    padding = "The timed uncached pass is padded to a power of two, and to at least 32 tokens."
    return f'<div class="columns">{tables}</div>' + render_paragraph(agreement) + render_paragraph(padding)
