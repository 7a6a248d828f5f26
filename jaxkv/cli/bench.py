"""Measure prefill and decode throughput on this device, relative to its measured memory bandwidth."""

import dataclasses
import json
import os
import typing
from argparse import Namespace
from collections.abc import Sequence
from typing import Literal

from jaxkv.cli.flags import MODEL_HELP, add_dtype_flag, add_json_flag
from jaxkv.cli.parser import CommandParser, format_choices
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.units import format_bytes
from jaxkv.config.validation import Table, validate_value
from jaxkv.reporting.tables import format_table

GpuName = Literal["h100", "a100", "l4", "t4"]

_LOAD_OPTIONS = ("kv_dtype", "kv_budget", "eviction", "weights", "page_size", "mesh")
_THROUGHPUT_HEADER = ("batch", "context", "prefill", "decode", "bandwidth", "utilization", "cache", "sizer")
_COMPILE_HEADER = ("batch", "context", "launches per step", "decode temporary", "prefill temporary", "cache")
_MIN_COLUMN_WIDTH = 9


def add_arguments(parser: CommandParser) -> None:
    parser.add_flag(
        "--model", f"{MODEL_HELP} A preset or a TOML config gets random weights.", default="smollm2-135m"
    )
    parser.add_flag(
        "--batch", "Batch sizes. By default 1, 8 and 32 at 128 tokens, and 1 at 4,096.", int, arity="list"
    )
    parser.add_flag(
        "--context", "Cached tokens per sequence. With --batch, 128 by default.", int, arity="list"
    )
    parser.add_flag("--steps", "Decode steps to time. By default 16 on a CPU, and otherwise 128.", int)
    add_dtype_flag(parser)
    parser.add_fields(LoadOptions, _LOAD_OPTIONS)
    parser.add_flag(
        "--compile-for",
        "Instead of timing, compile for this GPU, which need not be present, and print the kernel launches "
        "per step, the temporary memory and the cache size. The default cases are 1 x 256 and 32 x 4,096.",
        metavar=format_choices(typing.get_args(GpuName)),
    )
    add_json_flag(parser, "benchmark case")


def run(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("dtype", *_LOAD_OPTIONS)}
    if arguments.compile_for is None:
        _print_measurements(arguments, options)
    else:
        _print_compile_reports(arguments, options)


def _print_measurements(arguments: Namespace, options: Table) -> None:
    from jaxkv.benchmarking.api import load_or_create_model, run_cases

    lm = load_or_create_model(arguments.model, **options)
    attention = None
    for case in run_cases(lm, arguments.batch, arguments.context, arguments.steps):
        if arguments.json:
            print(json.dumps(dataclasses.asdict(case)), flush=True)
            continue
        if attention is None:
            environment = f"{lm.config.dtype} on {case.device}, jax {case.jax_version}"
            print(f"{arguments.model} in {environment}; tokens per second\n")
        elif attention != case.attention and case.kernel_error is None:
            print("\nWith XLA attention only:")
        elif attention != case.attention:
            verdict = "agrees with" if case.kernel_agrees else "DIFFERS FROM"
            print(f"\nThe {case.attention} kernel {verdict} XLA attention (error {case.kernel_error:.2g}):")
        speeds = f"{case.prefill_speed:,.0f}", f"{case.decode_speed:,.1f}"
        bandwidth = f"{format_bytes(case.bandwidth)}/s", f"{case.bandwidth_share:.0%}"
        sizes = format_bytes(case.device_bytes), format_bytes(case.sized_bytes)
        row = (case.batch, f"{case.context:,}", *speeds, *bandwidth, *sizes)
        _print_table_row(row, _THROUGHPUT_HEADER, print_header=attention is None)
        attention = case.attention


def _print_compile_reports(arguments: Namespace, options: Table) -> None:
    gpu = validate_value("GPU", arguments.compile_for, GpuName)
    os.environ["JAX_PLATFORMS"] = "cpu"  # otherwise the CUDA plugin requires a GPU
    from jaxkv.benchmarking.compile_report import OfflineCompiler
    from jaxkv.loading import read_model_config

    compiler = OfflineCompiler(read_model_config(arguments.model), gpu, **options)
    for index, report in enumerate(compiler.report_cases(arguments.batch or (), arguments.context or ())):
        if arguments.json:
            print(json.dumps(dataclasses.asdict(report)), flush=True)
            continue
        if index == 0:
            target = f"the {gpu.upper()} by jax {report.jax_version}"
            print(f"{arguments.model} in {report.dtype}, compiled for {target}\n")
        sizes = report.temporary_bytes, report.prefill_temporary_bytes, report.cache_bytes
        row = (report.batch, f"{report.context:,}", report.launches_per_step, *map(format_bytes, sizes))
        _print_table_row(row, _COMPILE_HEADER, print_header=index == 0)


def _print_table_row(row: Sequence[object], header: Sequence[str], print_header: bool) -> None:
    """Print a row as soon as it is measured. The padded `header` fixes the column widths across rows."""
    table = format_table([row], [name.rjust(_MIN_COLUMN_WIDTH) for name in header], left_aligned_columns=0)
    print(table if print_header else table.splitlines()[-1], flush=True)
