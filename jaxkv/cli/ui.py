"""Serve the web UI on localhost: the sizer, and generation token by token."""

from argparse import Namespace

from jaxkv.cli.flags import MODEL_HELP
from jaxkv.cli.parser import CommandParser
from jaxkv.ui import DEFAULT_MODEL, launch_ui


def add_arguments(parser: CommandParser) -> None:
    parser.add_flag("--model", f"The model that generates. {MODEL_HELP}", default=DEFAULT_MODEL)
    parser.add_flag("--port", "The port to listen on. By default the first free one from 7860.", int)


def run(arguments: Namespace) -> None:
    launch_ui(arguments.model, port=arguments.port, block=True)
