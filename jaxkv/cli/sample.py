"""Generate text. Several prompts are decoded with continuous batching. With no --model, or with a config as
the model, a small model is trained first."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import jaxkv
from jaxkv.cli.flags import MODEL_HELP, add_dtype_flag, add_json_flag
from jaxkv.cli.parser import CommandParser, get_field_values
from jaxkv.config.dtypes import parse_model_dtype
from jaxkv.config.files import open_text, read_tables
from jaxkv.config.generation import OutputOptions, Settings, SettingsKwargs
from jaxkv.config.json_text import decode_json
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.sources import Source, resolve_source
from jaxkv.config.validation import Table, drop_unset, to_table
from jaxkv.data.prompts import read_prompts
from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.errors import JaxkvError
from jaxkv.reporting.logs import logger
from jaxkv.reporting.progress import ProgressBar

if TYPE_CHECKING:
    from jaxkv.engine.completion import Completion
    from jaxkv.lm import LM

_DEFAULT_PRESET = "tiny-gqa"


def add_arguments(parser: CommandParser) -> None:
    parser.add_flag(
        "--model", f"{MODEL_HELP} A preset or a TOML config is trained first. By default {_DEFAULT_PRESET}."
    )
    parser.add_flag("--prompt", "The text to continue.", arity="repeated")
    parser.add_flag(
        "--prompts",
        "A file of prompts: lines of text, or JSON, CSV or Parquet records. Implies --json.",
        Path,
    )
    parser.add_flag(
        "--text-field",
        "The field that holds a record's text. It applies to --data, or else to --prompts.",
    )
    parser.add_switch(
        "--chat",
        "Apply the model's chat template. With no prompt, chat interactively, with prefix caching between "
        "turns.",
    )
    parser.add_flag("--system", "The system message of a chat.")
    parser.add_flag("--tools", "A JSON file with a list of tool schemas, for the chat template.", Path)
    parser.add_flag(
        "--chat-template-kwargs",
        "Variables of the chat template, as in '{\"enable_thinking\": false}'.",
        metavar="JSON",
    )
    add_json_flag(parser, "completion")

    parser.start_section("generation")
    parser.add_fields(Settings, SettingsKwargs.__annotations__, overridden_by="the checkpoint")
    parser.add_fields(OutputOptions)
    parser.add_switch("--no-ignore-eos", "Override a checkpoint's ignore_eos.")
    parser.add_switch("--no-cache", "Recompute the whole sequence at each step: the quadratic reference.")
    parser.add_flag(
        "--draft",
        "Use speculative decoding, with `lookup` (prompt lookup) or a smaller draft model. The output is "
        "the same.",
    )

    parser.start_section("model and cache")
    add_dtype_flag(parser)
    parser.add_fields(LoadOptions)

    parser.start_section("training", "For a --model that is a config.")
    parser.add_flag("--data", "The training text. By default the built-in text.", Path)
    parser.add_flag("--steps", "Optimizer steps. By default the config's.", int)


def run(arguments: Namespace) -> None:
    settings, options = get_field_values(arguments, Settings), get_field_values(arguments, LoadOptions)
    # Validate the input before training or loading a model, which is slow.
    Settings(**settings)
    if LoadOptions(**options).eviction:
        from jaxkv.engine.eviction.scorers import get_scorer_class  # imports JAX

        get_scorer_class(options["eviction"])
    output = OutputOptions(**get_field_values(arguments, OutputOptions))
    if arguments.dtype:
        parse_model_dtype(arguments.dtype)
    if arguments.system is not None and not arguments.chat:
        raise JaxkvError("--system requires --chat")
    requests = _read_requests(arguments)
    is_interactive, has_samples = arguments.chat and not requests, (output.n or 1) > 1
    if is_interactive and has_samples:
        raise JaxkvError(
            "--n needs --prompt or --prompts: an interactive chat has one reply for each message"
        )
    as_json = arguments.json or bool(arguments.prompts) or output.logprobs is not None
    settings |= _read_template_options(arguments) | to_table(output)

    source = _prepare_model(arguments)
    lm = jaxkv.load(source, dtype=arguments.dtype, **options)
    if arguments.no_ignore_eos:
        settings["ignore_eos"] = False
    settings["use_cache"] = not arguments.no_cache
    if arguments.draft == "lookup":
        settings["draft"] = "lookup"
    elif arguments.draft:
        settings["draft"] = jaxkv.load(
            arguments.draft, dtype=arguments.dtype, weights=arguments.weights, mesh=arguments.mesh
        )

    if is_interactive:
        _run_chat(lm, arguments.system, settings, as_json)
        return
    requests = requests or [{"prompt": _get_default_prompt(lm)}]
    if len(requests) == 1 and not as_json and not has_samples:
        echoed_prompt = "" if arguments.chat else "".join(arguments.prompt or ())
        _print_stream(lm.stream(requests[0]["prompt"], **settings), echoed_prompt)
    else:
        _print_completions(lm, requests, settings, as_json, show_progress=bool(arguments.prompts))
    logger.info(str(lm.stats))


def _read_requests(arguments: Namespace) -> list[Table]:
    """The requests of --prompt or --prompts. With --chat, a text prompt becomes a list of messages."""
    if arguments.prompt and arguments.prompts:
        raise JaxkvError("give --prompt or --prompts, not both")
    requests: list[Table] = [{"prompt": text} for text in arguments.prompt or ()]
    if arguments.prompts:
        requests = read_prompts(arguments.prompts, None if arguments.data else arguments.text_field)
    system_messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    for request in requests:
        if arguments.chat and isinstance(request["prompt"], str):
            request["prompt"] = [*system_messages, {"role": "user", "content": request["prompt"]}]
    return requests


def _read_template_options(arguments: Namespace) -> Table:
    texts = {"chat_template_kwargs": arguments.chat_template_kwargs}
    if arguments.tools:
        with open_text(arguments.tools) as file:
            texts["tools"] = file.read()
    return {name: decode_json(x, f"--{name.replace('_', '-')}") for name, x in drop_unset(texts).items()}


def _prepare_model(arguments: Namespace) -> Source:
    """The source to load. If --model is a config or absent, it is trained unless it is cached."""
    model, data, steps = arguments.model, arguments.data, arguments.steps
    has_training_flags = bool(data) or steps is not None
    if model is not None and resolve_source(model, prefer_weights=not has_training_flags).kind != "config":
        if has_training_flags:
            raise JaxkvError("--data and --steps train a new model; to fine-tune one, use `jaxkv train`")
        return model
    if arguments.chat:
        raise JaxkvError("--chat requires a chat model, such as --model HuggingFaceTB/SmolLM2-135M-Instruct")
    if model is not None and "train" not in read_tables(model) and not has_training_flags:
        raise JaxkvError(
            f"{model} is a config with no weights: give a Hub id (such as openai-community/gpt2) or a model "
            "directory, or --data to train it"
        )
    from jaxkv.training.api import get_or_train_model

    return get_or_train_model(
        model or _DEFAULT_PRESET, data, steps=steps, text_field=data and arguments.text_field
    )


def _get_default_prompt(lm: "LM") -> str:
    """Empty if the tokenizer has a BOS token. Otherwise a newline, or a character in the vocabulary."""
    if isinstance(lm.tokenizer, CharTokenizer) and lm.tokenizer.start_id is None:
        return min(lm.tokenizer.characters, key=lambda character: character != "\n")
    return "" if lm.tokenizer and lm.tokenizer.start_id is not None else "\n"


def _print_stream(text_deltas: Iterable[str], prompt: str = "") -> None:
    """Print each text delta as it arrives. On a terminal, `prompt` precedes the first."""
    prefix = prompt if sys.stdout.isatty() else ""
    for text_delta in text_deltas:
        print(prefix + text_delta, end="", flush=True)
        prefix = ""
    print(prefix, flush=True)


def _print_completions(
    lm: "LM", requests: list[Table], settings: Table, as_json: bool, show_progress: bool
) -> None:
    id_fields = [{"id": request.pop("id")} if "id" in request else {} for request in requests]
    if any(table.get("n") for table in (settings, *requests)):  # a line number no longer identifies a prompt
        id_fields = [fields | {"prompt_index": index} for index, fields in enumerate(id_fields)]
    completions, failed_indices = lm.completions(requests, **settings), set()
    # On one terminal, the progress bar and the completions would overwrite each other.
    with ProgressBar("sampling", len(requests), visible=show_progress and not sys.stdout.isatty()) as bar:
        for completion in completions:
            index = completion.prompt_index
            if as_json:
                print(json.dumps(id_fields[index] | _to_record(lm, completion), default=str), flush=True)
            else:
                print(f"--- {index + 1} ---\n{completion.text}", flush=True)
            bar.update(index + 1, f"{completion.stats.decode_speed:,.0f} tokens/s")
            if completion.finish_reason == "error":
                failed_indices.add(index)
    if failure_count := len(failed_indices):
        raise JaxkvError(f"{failure_count} of {len(requests)} prompts failed, and the others are complete")


def _run_chat(lm: "LM", system: str | None, settings: Table, as_json: bool) -> None:
    lm.encode("", chat=True)  # rejects a model with no chat template before reading any input
    conversation = lm.conversation(system, **settings)
    initial_messages = list(conversation.messages)
    logger.info("Type a message. /reset clears the history, Ctrl-C aborts a reply, and Ctrl-D exits.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            logger.info("")
            return
        try:
            if (message := line.strip()) == "/reset":
                conversation.messages = list(initial_messages)
            elif message:
                if as_json:
                    print(json.dumps(_to_record(lm, conversation.send(message))), flush=True)
                else:
                    _print_stream(conversation.stream(message))
                logger.info(str(lm.stats))
        except JaxkvError as error:
            if not sys.stdin.isatty():
                raise
            logger.info(f"{error}; /reset clears the history")
        except KeyboardInterrupt:
            logger.info("\nThe reply was aborted.")


def _to_record(lm: "LM", completion: "Completion") -> Table:
    def describe_token(token: int, logprob: float) -> Table:
        return {"token": token, "text": lm.tokenizer and lm.tokenizer.decode([token]), "logprob": logprob}

    record: Table = {name: getattr(completion, name) for name in ("text", "tokens", "finish_reason")}
    if completion.logprobs is not None:
        record["logprobs"] = [
            describe_token(x.token, x.logprob) | {"top": [describe_token(*item) for item in x.top.items()]}
            for x in completion.logprobs
        ]
    return record
