"""Measure a model's next-token loss on a text or on the assistant's tokens of chat records, or its recall of
a cached context. Attention reads the KV cache, so the result includes the cache's quantization error."""

import dataclasses
import json
import typing
from argparse import Namespace
from pathlib import Path

import jaxkv
from jaxkv.cli.flags import DATA_HELP, MODEL_HELP, add_dtype_flag, add_json_flag, parse_integers
from jaxkv.cli.parser import CommandParser, format_choices
from jaxkv.config.conversion import ConversionConfig
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.validation import Table, drop_unset
from jaxkv.errors import JaxkvError, create_unknown_name_error
from jaxkv.evaluation.recall_tasks import DEFAULT_SAMPLES, RecallTask
from jaxkv.reporting.tables import format_table

_LOAD_OPTIONS = ["kv_dtype", "kv_budget", "eviction"]  # the fields of `LoadOptions` that are flags
_LOSS_OPTIONS = ["lines", "max_tokens", "prompt_tokens", "chunk"]
_RECALL_OPTIONS = ["samples", "questions", "seed"]
_TASKS = ("loss", "recall", *typing.get_args(RecallTask))


def add_arguments(parser: CommandParser) -> None:
    parser.add_flag("--model", MODEL_HELP, required=True)
    parser.add_flag(
        "--task",
        "loss, the default; recall, for the recall tasks that suit the model; or one or more of those tasks.",
        arity="list",
        metavar=format_choices(_TASKS),
    )
    parser.add_flag(
        "--data",
        f"{DATA_HELP} For recall it is the filler, by default the built-in text.",
        Path,
        arity="list",
    )
    parser.add_flag(
        "--context",
        "Tokens per sequence. By default 1,024, or the model's max_context if that is less. "
        "Recall takes several, as in 512,2048.",
        lambda text: parse_integers(text, "several as in 512,2048"),
        metavar="INT",
    )
    # Conversion evaluates in the same way, so its fields have the same meaning and defaults.
    parser.add_fields(ConversionConfig, ["text_field"])
    add_dtype_flag(parser)
    parser.add_fields(LoadOptions, _LOAD_OPTIONS)
    add_json_flag(parser)

    parser.start_section("loss")
    parser.add_fields(ConversionConfig, ["lines"])
    parser.add_flag("--max-tokens", "Read at most this many tokens of the data. By default all.", int)
    parser.add_flag("--prompt-tokens", "Cache this many tokens of each sequence, without counting them.", int)
    parser.add_flag(
        "--chunk", "Tokens per step; 1 is equivalent to decoding. By default it depends on the device.", int
    )

    parser.start_section("recall")
    parser.add_flag("--samples", f"Contexts for each task and length. By default {DEFAULT_SAMPLES}.", int)
    parser.add_flag("--questions", "Questions per context. By default 20, or fewer in a short one.", int)
    parser.add_flag("--seed", "Seeds the contexts and the questions. By default 0.", int)


def run(arguments: Namespace) -> None:
    tasks = arguments.task or ["loss"]
    for task in tasks:
        if task not in _TASKS:
            raise create_unknown_name_error("task", task, _TASKS)
        if task in ("loss", "recall") and len(tasks) > 1:
            raise JaxkvError(f"--task {task} cannot be combined with another task")
    is_loss, given_options = tasks == ["loss"], drop_unset(vars(arguments))
    for name in _RECALL_OPTIONS if is_loss else _LOSS_OPTIONS:
        if name in given_options:
            raise JaxkvError(f"--{name.replace('_', '-')} does not apply to --task {tasks[0]}")
    names = ["data", "context", "text_field", "dtype", *_LOAD_OPTIONS, *_LOSS_OPTIONS, *_RECALL_OPTIONS]
    options: Table = {name: given_options[name] for name in names if name in given_options}
    if is_loss:
        _run_loss(arguments, options)
    else:
        result = jaxkv.evaluate_recall(
            arguments.model, tasks=None if tasks == ["recall"] else tasks, progress=True, **options
        )
        print(json.dumps(result.to_dict()) if arguments.json else result)


def _run_loss(arguments: Namespace, options: Table) -> None:
    if "data" not in options:
        raise JaxkvError("for --task loss, this flag is required: --data")
    evaluation = jaxkv.evaluate(arguments.model, progress=True, **options)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(evaluation)))
        return
    prompt_note = f", after prompts of {evaluation.prompt_tokens:,}" if evaluation.prompt_tokens else ""
    print(
        f"loss {evaluation.loss:.4f}, perplexity {evaluation.perplexity:,.2f}, "
        f"over {evaluation.tokens:,} tokens in sequences of {evaluation.context:,}{prompt_note}\n"
    )
    rows = [(f"{x.start}-{x.stop - 1}", f"{x.tokens:,}", f"{x.loss:.4f}") for x in evaluation.by_position]
    print(format_table(rows, ["positions", "tokens", "loss"]))
