"""Train or fine-tune a model. Repeat the command to resume the run."""

import dataclasses
import json
from argparse import Namespace
from pathlib import Path

import jaxkv
from jaxkv.cli.flags import MODEL_HELP, add_data_flags, add_json_flag, add_set_flag, parse_integers
from jaxkv.cli.parser import CommandParser, get_field_values
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.training import TrainConfig, parse_overrides


def add_arguments(parser: CommandParser) -> None:
    parser.add_config("A preset or a TOML file. By default tiny-gqa.")
    add_data_flags(parser, "a tenth of the data")
    parser.add_flag("--out", "The run directory. By default one under runs/, named by a hash.", Path)
    parser.add_flag("--model", f"The model to fine-tune. {MODEL_HELP}")
    parser.add_flag("--teacher", f"The model to distill, in place of the next-token loss. {MODEL_HELP}")
    parser.add_flag("--stop-at", "Save a checkpoint and stop after this step, as Ctrl-C does.", int)
    parser.add_switch("--tensorboard", "Also write the metrics to OUT/tensorboard. Needs tensorboardX.")
    parser.add_fields(LoadOptions, ["mesh"])
    add_json_flag(parser)

    parser.start_section("settings", "These override the config, which overrides the defaults.")
    parser.add_flag(
        "--kv-heads",
        "KV heads: as many as the query heads for MHA, and 1 for MQA. 4,1,1 gives each layer's count.",
        parse_integers,
        metavar="INT",
    )
    parser.add_fields(TrainConfig, overridden_by="the config")
    add_set_flag(parser)


def run(arguments: Namespace) -> None:
    overrides = parse_overrides(arguments.set or ()) | get_field_values(arguments, TrainConfig)
    if arguments.kv_heads is not None:
        overrides["num_kv_heads"] = arguments.kv_heads
    result = jaxkv.train(
        arguments.config,
        arguments.data,
        arguments.out,
        val_data=arguments.val_data,
        model=arguments.model,
        teacher=arguments.teacher,
        mesh=arguments.mesh,
        stop_at=arguments.stop_at,
        tensorboard=arguments.tensorboard,
        **overrides,
    )
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result), default=str))
    else:
        print(
            f"validation loss {result.val_loss:.4f} after {result.steps:,} steps, "
            f"with {result.parameters:,} parameters: {result.folder}"
        )
