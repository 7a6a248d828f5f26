"""The web UI (`jaxkv ui`): a cache size calculator, and a token-by-token view of decoding."""

import importlib.util
import os
import typing
from typing import Annotated

from msgspec import Meta

from jaxkv.config.sources import Source
from jaxkv.config.validation import validate_value
from jaxkv.errors import JaxkvError

if typing.TYPE_CHECKING:
    import gradio

    from jaxkv.lm import LM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def launch_ui(
    model: "Source | LM" = DEFAULT_MODEL, *, port: int | None = None, block: bool = False
) -> "gradio.Blocks":
    """Serve the web UI on 127.0.0.1. A notebook shows it inline. The result's `close()` stops the server.

    Args:
        model: The model of the token-by-token tab: an `LM`, or a source for `jaxkv.load`. A source is loaded
            on first use, so the calculator starts no JAX backend.
        port: Defaults to the first free port from 7860.
        block: Serve until interrupted, instead of returning.
    """
    port = validate_value("port", port, Annotated[int, Meta(ge=1, le=65535)] | None)
    if importlib.util.find_spec("gradio") is None:
        raise JaxkvError("the web UI needs Gradio: install jaxkv with its ui extra, or `pip install gradio`")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    from jaxkv.ui.app import serve_app

    return serve_app(model, port, block)
