"""Builds the Gradio app from its tabs, and starts its server."""

import typing
from pathlib import Path

import gradio as gr

from jaxkv.config.sources import Source
from jaxkv.errors import JaxkvError
from jaxkv.ui.calculator import add_calculator_tab
from jaxkv.ui.stepper import add_stepper_tab

if typing.TYPE_CHECKING:
    from jaxkv.lm import LM


def serve_app(model: "Source | LM", port: int | None, block: bool) -> gr.Blocks:
    with gr.Blocks(title="jaxkv", analytics_enabled=False) as app:
        with gr.Tab("Calculator"):
            add_calculator_tab(app)
        with gr.Tab("Token by token"):
            add_stepper_tab(model)
    script = Path(__file__).with_name("dropdown.js").read_text(encoding="utf-8")
    try:
        app.launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,  # on Colab, Gradio would otherwise open a public link
            ssr_mode=False,
            prevent_thread_lock=True,
            quiet=True,
            # The default theme would fetch its fonts from Google.
            theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css_paths=Path(__file__).with_name("app.css"),
            head=f"<script>{script}</script>",
            footer_links=[],
        )
    except OSError as error:
        if port is None or error.errno:  # Gradio reports a port that it cannot bind without an errno
            raise
        raise JaxkvError(f"port {port} is in use or reserved: give another port, or none") from error
    print(f"The jaxkv web UI is at {app.local_url}", flush=True)
    if block:
        app.block_thread()
    return app
