"""Flags and help texts that several commands share, and that no dataclass declares."""

from argparse import ArgumentTypeError
from pathlib import Path

from jaxkv.cli.parser import CommandParser

MODEL_HELP = "A Hub id (ID or ID@REVISION), a Hugging Face directory or a jaxkv directory."
DATA_HELP = "Text, JSON, CSV or Parquet files, or directories of them."


def parse_integers(text: str, list_hint: str = "one per layer as in 4,1,1") -> int | list[int]:
    """Parse one integer, or several: "4,1,1" or "[4, 1, 1]"."""
    try:
        counts = [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected an integer, or {list_hint}, not {text!r}") from None
    return counts if len(counts) > 1 else counts[0]


def add_data_flags(parser: CommandParser, held_out: str) -> None:
    """Add --data and --val-data. `held_out` is the part of the data that replaces an absent --val-data."""
    parser.add_flag("--data", f"{DATA_HELP} By default the built-in text.", Path, arity="list")
    parser.add_flag("--val-data", f"Validation data. By default {held_out} is held out.", Path, arity="list")


def add_dtype_flag(parser: CommandParser) -> None:
    parser.add_flag("--dtype", "The model's dtype: fp32, bf16 or fp16. By default its config's.")


def add_set_flag(parser: CommandParser) -> None:
    parser.add_flag(
        "--set",
        "Override any settings of [model] or [train], as in --set num_layers=6 warmup=0.1. "
        'A list is written as in "kv_heads=[4,1,1]".',
        arity="list",
        metavar="NAME=VALUE",
    )


def add_json_flag(parser: CommandParser, item: str | None = None) -> None:
    parser.add_switch("--json", f"Print one JSON object per {item}." if item else "Print one JSON object.")
