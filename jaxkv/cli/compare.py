"""Compare the loss, recall, memory and speed of variants with different KV heads, attention kinds, cache
dtypes, windows or budgets. Writes an HTML report, plots, a LaTeX table, JSON and CSV. Repeat the command to
resume, or with more variants to extend it."""

import json
import re
from argparse import Namespace
from pathlib import Path
from typing import get_args

import jaxkv
from jaxkv.cli.flags import (
    MODEL_HELP,
    add_data_flags,
    add_dtype_flag,
    add_json_flag,
    add_set_flag,
    parse_integers,
)
from jaxkv.cli.parser import CommandParser, format_choices
from jaxkv.config.conversion import ConversionConfig, ConversionMethod
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.training import parse_overrides, parse_settings
from jaxkv.config.validation import Table, drop_unset
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.recall_tasks import RecallTask

# Whitespace separates a variant's settings, except within a TOML list, table or string.
_SETTING_PATTERN = re.compile(r"""(?:\[[^\]]*\]|\{[^}]*\}|"[^"]*"|='[^']*'|\S)+""")
_UNQUOTED_TEXT_PATTERN = re.compile(r"""(name|model)=(?!["'])(.*)""")
# Flags that `jaxkv.compare` takes under the same name.
_ARGUMENTS = (
    *("model", "kv_heads", "kv_dtype", "window", "kv_budget", "eviction", "method", "names", "baseline"),
    *("equal", "cache_bytes", "seeds", "learning_rate", "recall_samples"),
    *("speed_only", "speed_contexts", "speed_batch", "device"),
    *("val_data", "steps", "context", "max_tokens", "dtype", "mesh", "lines", "text_field"),
)


def add_arguments(parser: CommandParser) -> None:
    parser.add_config(
        "A preset or a TOML file to train. By default tiny-gqa, or without --data sequence-copy."
    )
    add_data_flags(parser, "a tenth of the data")
    parser.add_fields(ConversionConfig, ["lines", "text_field"])
    parser.add_flag("--out", "The output directory. By default one under runs/, named by a hash.", Path)
    add_json_flag(parser)
    parser.set_defaults(command_line=parser.prog)

    parser.start_section("variants", "Every combination of the axes is a variant.")
    parser.add_flag(
        "--kv-heads",
        "KV head counts; 4,1,1 gives each layer's. With no axis, all from MHA to MQA.",
        parse_integers,
        arity="list",
        metavar="INT",
    )
    parser.add_flag("--kv-dtype", "Cache dtypes, as in bf16 int8 int4.", arity="list")
    parser.add_flag("--window", "Sliding-window sizes in tokens. 0 is full attention.", int, arity="list")
    parser.add_flag("--kv-budget", "Mean slots per KV head. 0 evicts no token.", int, arity="list")
    parser.add_flag(
        "--eviction", "Scorers for each budget, as in reconstruction snapkv recent.", arity="list"
    )
    parser.add_flag(
        "--variants",
        'Any overrides, one quoted list per variant: "kv_heads=[4,1,1]" "kv_heads=2 kv_share=3". '
        '"" is the unchanged config.',
        arity="list",
    )
    parser.add_flag("--names", "A name for each variant. By default labels such as GQA-4.", arity="list")
    parser.add_flag("--baseline", "The name of the variant to test against. By default the first.")

    parser.start_section("matching")
    parser.add_flag(
        "--equal",
        "cache resizes the variants to equal cache bytes. Parameters are matched by default.",
        arity="list",
        metavar="{parameters,cache}",
    )
    parser.add_flag(
        "--cache-bytes",
        "Byte budgets for one sequence's cache, as in 24kB. By default that of --equal cache is the first "
        "variant's size, or with --model the smallest's.",
        arity="list",
        metavar="SIZE",
    )
    parser.add_switch("--no-equal-parameters", "Do not resize the MLP to equalize the parameter counts.")

    parser.start_section("settings of every variant")
    parser.add_flag("--seeds", "Training runs per variant.", int, default=3)
    parser.add_flag(
        "--learning-rate", "One, or several of which each variant takes its best.", float, arity="list"
    )
    parser.add_flag(
        "--steps",
        "Optimizer steps per run, by default the config's. With --model, distillation steps, by default 0.",
        int,
    )
    parser.add_flag(
        "--context",
        "Tokens per sequence. By default as for `jaxkv train`, or with --model as for `jaxkv convert`.",
        int,
    )
    add_dtype_flag(parser)
    parser.add_fields(LoadOptions, ["mesh"])
    add_set_flag(parser)

    parser.start_section(
        "finished models", "Nothing is trained. kv_heads and kv_rank convert the first model."
    )
    parser.add_flag("--model", f"{MODEL_HELP} Each of several is a variant.", arity="list")
    parser.add_flag(
        "--method",
        "How KV heads are merged. Several are an axis. By default calibrated.",
        arity="list",
        metavar=format_choices(get_args(ConversionMethod)),
    )
    parser.add_fields(ConversionConfig, ["max_tokens"])

    parser.start_section("recall")
    parser.add_switch("--recall", "Measure recall. On synthetic data it is measured by default.", None)
    parser.add_switch("--no-recall", "Do not measure recall.")
    parser.add_flag(
        "--recall-task",
        "Measure recall on this task. By default multi-key, or that of the synthetic data.",
        metavar=format_choices(get_args(RecallTask)),
    )
    parser.add_flag("--recall-samples", "The number of contexts.", int, default=20)

    parser.start_section("speed and memory")
    parser.add_switch("--no-speed", "Do not time decoding.")
    parser.add_switch("--speed-only", "Only time decoding, with random weights and no training.")
    parser.add_flag(
        "--speed-contexts",
        "Further contexts to size and time, as projections. By default 4096, or with --speed-only "
        "128 1024 4096.",
        int,
        arity="list",
    )
    parser.add_flag("--speed-batch", "The large batch size to time. By default 32, or as many as fit.", int)
    parser.add_flag(
        "--device", "The device or memory size for which the largest batch is reported.", default="v5e"
    )


def run(arguments: Namespace) -> None:
    overrides = parse_overrides(arguments.set or ())
    if "window" in overrides:
        raise JaxkvError("window is an axis of the comparison: use --window instead of --set")
    comparison = jaxkv.compare(
        arguments.config,
        arguments.data,
        arguments.out,
        variants=[_parse_variant(text) for text in arguments.variants or ()],
        equal_parameters=not arguments.no_equal_parameters,
        recall=False if arguments.no_recall else arguments.recall_task or arguments.recall,
        speed=not arguments.no_speed,
        command=arguments.command_line,
        **overrides | drop_unset({name: getattr(arguments, name) for name in _ARGUMENTS}),
    )
    print(json.dumps(comparison.as_dict()) if arguments.json else comparison)


def _parse_variant(text: str) -> Table:
    """A `name` or a `model` is a string even if TOML would parse it as a number, as in name=1.10."""
    pairs = _SETTING_PATTERN.findall(text)
    matches = filter(None, map(_UNQUOTED_TEXT_PATTERN.fullmatch, pairs))
    return parse_settings(pairs) | {match[1]: match[2] for match in matches}
