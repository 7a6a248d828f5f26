"""Write a copy of a model with fewer KV heads or a latent cache, and print its loss before and after."""

import json
import typing
from argparse import Namespace
from pathlib import Path

import jaxkv
from jaxkv.cli.flags import MODEL_HELP, add_data_flags, add_json_flag, parse_integers
from jaxkv.cli.parser import CommandParser, format_choices, get_field_values
from jaxkv.config.conversion import ConversionConfig, ConversionTarget, SizeName
from jaxkv.config.sources import expand_path


def add_arguments(parser: CommandParser) -> None:
    parser.add_flag("--model", f"{MODEL_HELP} It is not modified.", required=True)
    add_data_flags(parser, "the start of the data")
    parser.add_flag("--out", "A new or empty directory. By default runs/MODEL-kvN, -rankN or -bytesN.", Path)
    add_json_flag(parser)
    parser.start_section("the converted cache", "Give one of --kv-heads, --kv-rank and --bytes-per-token.")
    for flag, meaning in (
        ("--kv-heads", "A divisor of the model's number of KV heads"),
        ("--kv-rank", "The number of values per token and layer in a latent cache"),
    ):
        parser.add_flag(flag, f"{meaning}, or one per layer as in 4,2,2.", parse_integers, metavar="INT")
    parser.add_flag(
        "--rope-head-dim",
        "How many of a latent cache's values form a decoupled rotary key. By default keys are expanded at "
        "each step, which is slower and adds less loss.",
        int,
    )
    parser.add_flag("--bytes-per-token", "A budget to divide among the layers by their sensitivity.", int)
    parser.add_flag(
        "--allocate",
        "The size that --bytes-per-token chooses for each layer. By default kv_rank.",
        metavar=format_choices(typing.get_args(SizeName)),
    )
    parser.start_section("conversion settings")
    parser.add_fields(ConversionConfig)


def run(arguments: Namespace) -> None:
    target = get_field_values(arguments, ConversionTarget)
    conversion = jaxkv.convert(
        arguments.model,
        data=arguments.data,
        out=arguments.out or _get_default_directory(arguments.model, ConversionTarget(**target)),
        val_data=arguments.val_data,
        **target,
        **get_field_values(arguments, ConversionConfig),
    )
    print(json.dumps(conversion.as_dict()) if arguments.json else conversion)


def _get_default_directory(model: str, target: ConversionTarget) -> Path:
    parts = {
        "kv": target.kv_heads,
        "rank": target.kv_rank,
        "rope": target.rope_head_dim,
        "bytes": target.bytes_per_token,
    }
    suffixes = [
        name + ("-per-layer" if isinstance(value, tuple) else str(value))
        for name, value in parts.items()
        if value
    ]
    return Path("runs", "-".join([expand_path(model).resolve().name, *suffixes]))
