"""Write a model as a Hugging Face directory that transformers loads: config, safetensors and tokenizer."""

from argparse import Namespace
from pathlib import Path

import jaxkv
from jaxkv.cli.flags import MODEL_HELP
from jaxkv.cli.parser import CommandParser


def add_arguments(parser: CommandParser) -> None:
    parser.add_flag("--model", MODEL_HELP, required=True)
    parser.add_flag("--out", "A new or empty directory.", Path, required=True)


def run(arguments: Namespace) -> None:
    architecture = jaxkv.export(arguments.model, arguments.out)
    print(f"exported a {architecture} to {arguments.out}")
