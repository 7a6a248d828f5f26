import dataclasses
import importlib
import importlib.metadata
import inspect
import re
import subprocess
import sys
from unittest import mock

import pytest

import jaxkv
from jaxkv.cli import COMMANDS, main
from jaxkv.cli.parser import CommandParser, get_field_values
from jaxkv.config.conversion import ConversionConfig
from jaxkv.config.generation import Settings
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.training import TrainConfig

# The flags of version 0.1.0, by command and arity.
RELEASED_FLAGS = {
    "sample": {
        "switch": "chat ignore-eos no-cache json",
        "one": "model prompts system data steps max-new-tokens temperature top-k top-p min-p "
        "repetition-penalty seed draft dtype kv-dtype weights context max-batch page-size "
        "pages mesh attention",
        "repeated": "prompt stop",
    },
    "size": {
        "switch": "table json",
        "one": "model context batch kv-dtype dtype device mesh layers heads kv-heads head-dim window "
        "parameters weight-bytes weights page-size plot",
        "list": "lengths",
    },
    "train": {
        "switch": "remat lines json",
        "one": "out model teacher kv-heads steps batch context seed optimizer learning-rate precision"
        " accumulate tokenizer save-every stop-at mesh",
        "list": "data val-data set",
    },
    "eval": {
        "switch": "lines json",
        "one": "model context max-tokens dtype kv-dtype chunk text-field",
        "list": "data",
    },
    "compare": {
        "switch": "no-equal-parameters no-speed speed-only json",
        "one": "out seeds steps context max-tokens dtype speed-batch device mesh",
        "list": "model method data val-data kv-heads kv-dtype window variants set speed-contexts",
    },
    "bench": {
        "switch": "json",
        "one": "model steps dtype kv-dtype weights page-size mesh",
        "list": "batch context",
    },
    "convert": {
        "switch": "lines json",
        "one": "model kv-heads out method steps batch learning-rate seed context max-tokens text-field",
        "list": "data val-data",
    },
    "export": {
        "one": "model out",
    },
    "ui": {
        "one": "model port",
    },
}
REQUIRED_ARGUMENTS = {
    "eval": ["--model", "m", "--data", "d"],
    "convert": ["--model", "m", "--kv-heads", "1"],
    "export": ["--model", "m", "--out", "o"],
}
SETTINGS_CLASSES = [
    ("sample", Settings),
    ("sample", LoadOptions),
    ("train", TrainConfig),
    ("convert", ConversionConfig),
]


def create_parser(command):
    parser = CommandParser(command, None)
    importlib.import_module(f"jaxkv.cli.{command}").add_arguments(parser)
    return parser


def parse_arguments(command, *tokens):
    return create_parser(command).parse_tokens([*REQUIRED_ARGUMENTS.get(command, ()), *tokens])


def format_help(command):
    return " ".join(create_parser(command).format_help().split())


def run_python(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_released_flags_keep_spelling_and_arity(command):
    for arity, names in RELEASED_FLAGS[command].items():
        for name in names.split():
            flag = f"--{name}"
            tokens = {"switch": [], "one": ["7"], "list": ["7", "8"], "repeated": ["7", flag, "8"]}[arity]
            value = getattr(parse_arguments(command, flag, *tokens), name.replace("-", "_"))
            if arity == "switch":
                assert value is True, flag
            elif arity == "one":
                assert float(str(value)) == 7, flag
            else:
                assert list(map(str, value))[-2:] == ["7", "8"], flag  # after any required argument


def test_repeated_list_flag_keeps_all_values():
    assert parse_arguments("train", "--set", "a=1", "b=2", "--set", "c=3").set == ["a=1", "b=2", "c=3"]


@pytest.mark.parametrize("command", ["size", "train", "compare"])
def test_config_is_an_optional_positional_argument(command):
    assert parse_arguments(command).config is None
    assert parse_arguments(command, "--json", "gpt2").config == "gpt2"


@pytest.mark.parametrize(("command", "settings_class"), SETTINGS_CLASSES)
def test_absent_flags_stay_unset(command, settings_class):
    assert get_field_values(parse_arguments(command), settings_class) == {}


@pytest.mark.parametrize(("command", "settings_class"), SETTINGS_CLASSES)
def test_every_field_has_a_flag_with_its_docstring(command, settings_class):
    help_texts = {action.dest: action.help for action in create_parser(command)._actions}
    source = " ".join(inspect.getsource(settings_class).split())
    for field in dataclasses.fields(settings_class):
        if field.name == "unsupported":  # only a checkpoint sets it
            continue
        docstring = re.search(rf' {field.name}: .*?"""(.*?)"""', source)[1]
        assert help_texts[field.name].startswith(docstring), field.name


def test_flag_values_have_the_types_of_their_fields():
    arguments = parse_arguments("sample", "--top_k=0", "--top-p", "1", "--ignore-eos", "--stop", "5")
    expected = {"top_k": 0, "top_p": 1.0, "stop": ["5"], "ignore_eos": True}
    assert repr(get_field_values(arguments, Settings)) == repr(expected)


def test_value_may_start_with_a_hyphen():
    arguments = parse_arguments("sample", "--stop", "---", "--prompt", "-a_b=c", "--json")
    assert (arguments.stop, arguments.prompt, arguments.json) == (["---"], ["-a_b=c"], True)


def test_train_flags_override_set_and_leave_the_rest_to_the_config(monkeypatch):
    train = mock.Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setitem(vars(jaxkv), "train", train)
    with pytest.raises(SystemExit, match="130"):
        main(["train", "--set", "kv_heads=4", "steps=5", "lines=true", "--kv-heads", "2", "--steps", "7"])
    given = {name: value for name, value in train.call_args.kwargs.items() if value is not None}
    assert given == {"num_kv_heads": 2, "steps": 7, "lines": True, "tensorboard": False}


@pytest.mark.parametrize("flags", [["--kv-heads", "4,1,1"], ["--set", "kv_heads=[4, 1, 1]"]])
def test_train_accepts_per_layer_kv_heads(monkeypatch, flags):
    train = mock.Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setitem(vars(jaxkv), "train", train)
    with pytest.raises(SystemExit, match="130"):
        main(["train", *flags])
    assert train.call_args.kwargs["num_kv_heads"] == [4, 1, 1]


@pytest.mark.parametrize(("command", "function_name"), [("size", "cache_size"), ("compare", "compare")])
def test_flag_defaults_equal_the_functions_defaults(command, function_name):
    parameters = inspect.signature(getattr(jaxkv, function_name)).parameters
    for name, default in vars(parse_arguments(command)).items():
        if default is not None and name in parameters:
            assert default == parameters[name].default, name


def test_help_shows_real_defaults():
    assert "By default 4096." in format_help("convert")
    assert "By default the config's value, or else 1000." in format_help("train")
    for command in COMMANDS:
        assert not re.search(r"\b(None|True|False)\b", format_help(command)), command


def test_help_does_not_import_jax():
    script = """
import contextlib, sys
from jaxkv.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print([name for name in ("jax", "transformers", "gradio") if name in sys.modules])
"""
    output = run_python(script)
    assert output.count("usage: jaxkv") == len(COMMANDS)
    assert output.splitlines()[-1] == "[]"


@pytest.mark.parametrize(("argv", "is_hidden"), [("None", True), ("['--version']", False)])
def test_torch_is_hidden_only_in_the_commands_own_process(argv, is_hidden):
    script = f"import sys; from jaxkv.cli import main; main({argv}); print('torch' in sys.modules)"
    assert run_python(script).splitlines()[-1] == str(is_hidden)


def test_version_does_not_require_installation(capsys, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", mock.Mock(side_effect=ModuleNotFoundError))
    main(["--version"])
    assert re.fullmatch(r"jaxkv \d+\.\d+\S*\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("sampel", "did you mean 'sample'?"),
        ("--verison", "did you mean '--version'?"),
        ("size gpt2 --contxt 4", "did you mean '--context'?"),
        ("size gpt2 -context=4", "did you mean '--context'?"),
        ("size gpt2 --xyz", "see `jaxkv size --help`"),
        ("size gpt2 --lengths --json", "--lengths: expected at least one argument"),
        ("size gpt2 --page-size 8", "--page-size requires --lengths"),
        ("sample --prompt Once upon a time", "unexpected argument 'upon'; quote a value"),
        ("eval --modle m", "did you mean '--model'?"),
        ("eval --model m", "required: --data"),
        ("sample --top-k many", "--top-k: invalid int value: 'many'"),
        ("sample --attention xal", "unknown attention 'xal'"),
        ("bench --compile-for h10", "did you mean 'h100'?"),
        ("size ./smal.toml", "did you mean 'small.toml'?"),
        ("sample --model ./smal.toml", "did you mean 'small.toml'?"),
        ("sample --prompts txet.txt", "did you mean 'text.txt'?"),
        ("train --data txet.txt", "did you mean 'text.txt'?"),
        ("eval --model ./m --data txet.txt", "did you mean 'text.txt'?"),
    ],
)
def test_usage_error_exits_with_one_line_message(capsys, tmp_path, monkeypatch, command_line, expected):
    monkeypatch.chdir(tmp_path)
    for name in ("small.toml", "text.txt"):
        (tmp_path / name).touch()
    with pytest.raises(SystemExit) as exit_info:
        main(command_line.split())
    out, err = capsys.readouterr()
    (message,) = (err or exit_info.value.code).splitlines()
    assert expected in message
    assert exit_info.value.code and not out
