"""Compute the exact size of a model's KV cache, and whether it fits a device. Numbers may have a suffix, as
in 32k, 7B or 24GB."""

import dataclasses
import json
from argparse import Namespace
from pathlib import Path

from jaxkv.cli.flags import add_dtype_flag, add_json_flag
from jaxkv.cli.parser import CommandParser
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.validation import drop_unset
from jaxkv.errors import JaxkvError
from jaxkv.sizer import DEVICES, cache_size
from jaxkv.sizer.paging import DEFAULT_PAGE_SIZE
from jaxkv.sizer.report import create_json_report, format_text_report
from jaxkv.sizer.sweep import format_sweep_table, list_sweep_variants, plot_sweep

# Every other argument is a keyword argument of `cache_size`.
_COMMAND_ARGUMENTS = ("config", "model", "table", "plot", "json")


def add_arguments(parser: CommandParser) -> None:
    parser.add_config(
        "A preset, TOML file or jaxkv directory; or a Hugging Face config.json, directory or Hub id. "
        "Without one, --layers, --kv-heads and --head-dim are required."
    )
    parser.add_flag("--model", "The same as CONFIG.")
    parser.add_flag("--context", "Tokens per sequence. By default the model's maximum.", metavar="N")
    parser.add_flag("--batch", "The batch size.", default=1, metavar="N")
    add_dtype_flag(parser)
    parser.add_fields(LoadOptions, ["kv_dtype", "weights", "mesh"])
    parser.add_flag("--kv-budget", "The mean slots per KV head, if tokens are evicted.", metavar="N")
    parser.add_flag("--device", f"{', '.join(DEVICES)}, or a memory size such as 24GB.")

    parser.start_section("model shape", "These override the config.")
    parser.add_flag("--layers", "The number of layers.", metavar="N")
    parser.add_flag("--heads", "The number of query heads.", metavar="N")
    parser.add_flag("--kv-heads", "The number of KV heads.", metavar="N")
    parser.add_flag("--head-dim", "Channels per head.", metavar="N")
    parser.add_flag("--window", "The sliding-window size in tokens.", metavar="N")
    parser.add_flag("--parameters", "The parameter count, if the config does not determine it.", metavar="N")
    parser.add_flag("--weight-bytes", "The size of quantized weights, such as 4.5GB.", metavar="N")

    parser.start_section("paged attention")
    parser.add_flag(
        "--lengths",
        "The lengths of concurrent requests, to compare a paged cache with a contiguous one.",
        arity="list",
        metavar="N",
    )
    parser.add_flag("--page-size", f"Tokens per page. By default {DEFAULT_PAGE_SIZE}.", metavar="N")

    parser.start_section("output")
    parser.add_switch("--table", "Add a table of sizes by KV head count and cache dtype.")
    parser.add_flag("--plot", "Plot that table into this .png, .svg or .pdf file.", Path)
    add_json_flag(parser)


def run(arguments: Namespace) -> None:
    if arguments.config and arguments.model:
        raise JaxkvError("CONFIG and --model are the same argument: give only one")
    if arguments.page_size is not None and not arguments.lengths:
        raise JaxkvError("--page-size requires --lengths")
    options = {name: value for name, value in vars(arguments).items() if name not in _COMMAND_ARGUMENTS}
    size = cache_size(arguments.config or arguments.model, **drop_unset(options))
    if arguments.plot:
        from jaxkv.reporting.plotting import save_figure  # matplotlib is slow to import

        save_figure(plot_sweep(size), arguments.plot)
    if arguments.json:
        report = create_json_report(size)
        if arguments.table:
            report["table"] = [dataclasses.asdict(variant) for variant in list_sweep_variants(size)]
        print(json.dumps(report))
    else:
        print(format_text_report(size) + (f"\n\n{format_sweep_table(size)}" if arguments.table else ""))
