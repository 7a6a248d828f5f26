"""The `jaxkv` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`, and its docstring is the
description in `--help`. A module imports JAX only inside `run`, so that `--help` is immediate.
"""

import atexit
import gc
import importlib
import io
import os
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from jaxkv.cli.parser import CommandParser
from jaxkv.errors import JaxkvError, create_unknown_name_error

COMMANDS = {
    "sample": "generate text; with no model, train a small one first",
    "size": "compute the size of a KV cache, and whether it fits a device",
    "train": "train or fine-tune a model",
    "eval": "measure a model's loss, perplexity or recall",
    "compare": "compare ways to shrink the cache by loss, recall, bytes and speed",
    "bench": "measure prefill and decode throughput on this device",
    "convert": "give a trained model fewer KV heads or a latent cache",
    "export": "write a model in the Hugging Face format",
    "ui": "serve the web UI: the sizer, and generation token by token",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. If `argv` is None, read `sys.argv` and also configure the process."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if argv is None:
        _configure_process()
        argv = sys.argv[1:]
    try:
        _run_command(*(argv or ["--help"]))
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (JaxkvError, OSError) as error:
        sys.exit(f"jaxkv: {error}")
    except KeyboardInterrupt:
        print("\njaxkv: interrupted", file=sys.stderr)
        sys.exit(130)


def _run_command(command: str, *tokens: str) -> None:
    if command in ("-h", "--help"):
        print("usage: jaxkv [--help] [--version] COMMAND [options]\n")
        print("\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items()))
        print("\n`jaxkv COMMAND --help` lists a command's options.")
    elif command == "--version":
        print(f"jaxkv {_read_version()}")
    elif command in COMMANDS:
        module = importlib.import_module(f"jaxkv.cli.{command}")
        parser = CommandParser(f"jaxkv {command}", module.__doc__)
        module.add_arguments(parser)
        module.run(parser.parse_tokens(tokens))
    elif command.startswith("-"):
        raise create_unknown_name_error("flag", command, ("--help", "--version"))
    else:
        raise create_unknown_name_error("command", command, COMMANDS)


def _configure_process() -> None:
    # Imports and tracing create millions of long-lived objects, which every collection would traverse.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # No command uses PyTorch, and transformers spends seconds importing it if it is installed.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def _read_version() -> str:
    """The version in a checkout's pyproject.toml, or else in the installed distribution's metadata."""
    path = Path(__file__).parents[2] / "pyproject.toml"
    project = tomllib.loads(path.read_text(encoding="utf-8")).get("project", {}) if path.is_file() else {}
    if project.get("name") == "jaxkv":
        return project["version"]
    from importlib import metadata  # slow to import

    return metadata.version("jaxkv")
