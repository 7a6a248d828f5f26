"""An argument parser that derives flags from dataclass fields, and reports errors in one line."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal, NoReturn

import msgspec.inspect

from jaxkv.config.validation import Table, drop_unset, get_annotations, get_type_info
from jaxkv.errors import suggest_name

type Converter = Callable[[str], object]
# "one" is `--flag a`, "list" is `--flag a b`, which may be repeated, and "repeated" is `--flag a --flag b`.
type Arity = Literal["one", "list", "repeated"]

_FLAG_PATTERN = re.compile(r"--?[A-Za-z][\w-]*")
_METAVARS: dict[Converter, str] = {int: "INT", float: "FLOAT", str: "TEXT", Path: "PATH"}
# Any other field is passed as text, which its dataclass validates.
_FIELD_CONVERTERS: dict[type, Converter] = {msgspec.inspect.IntType: int, msgspec.inspect.FloatType: float}


class CommandParser(argparse.ArgumentParser):
    """The parser of one subcommand. A flag that is absent and has no `default` is parsed as None."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, "%(prog)s [options]", description, allow_abbrev=False)
        self._section = self.add_argument_group()
        self._flags: dict[str, Arity | None] = {"-h": None, "--help": None}  # None takes no value

    def start_section(self, title: str, description: str | None = None) -> None:
        """List the flags that are added from now on under `title` in `--help`."""
        self._section = self.add_argument_group(title, description)

    def add_config(self, help: str) -> None:
        """Add the optional positional argument `config`."""
        self.usage = "%(prog)s [CONFIG] [options]"
        self.add_argument("config", nargs="?", metavar="CONFIG", help=help)

    def add_switch(self, flag: str, help: str, default: bool | None = False) -> None:
        """Add a flag that takes no value."""
        self._flags[flag] = None
        self._section.add_argument(flag, action="store_true", default=default, help=help.replace("%", "%%"))

    def add_flag(
        self,
        flag: str,
        help: str,
        converter: Converter = str,
        *,
        arity: Arity = "one",
        default: object = None,
        metavar: str | None = None,
        required: bool = False,
    ) -> None:
        """Add a flag that takes values. `--help` shows `default`, unless it is None."""
        self._flags[flag] = arity
        metavar = metavar or _METAVARS[converter]
        if required:
            self.usage = str(self.usage).replace("[options]", f"{flag} {metavar} [options]")
        if default is not None:
            help += f" By default {default}."
        if arity == "repeated":
            help += " Repeat the flag for several."
        self._section.add_argument(
            flag,
            action={"one": "store", "list": "extend", "repeated": "append"}[arity],
            nargs="+" if arity == "list" else None,
            type=converter,
            default=default,
            metavar=metavar,
            required=required,
            help=help.replace("%", "%%"),
        )

    def add_fields(
        self, settings_class: type, names: Collection[str] | None = None, overridden_by: str | None = None
    ) -> None:
        """Add flags for a dataclass's fields, with their types, docstrings and defaults.

        The default appears only in `--help`: an absent flag is None, so that it overrides nothing.

        Args:
            names: The fields to add. By default all.
            overridden_by: What takes precedence over the fields' defaults, as "the config".
        """
        docstrings = _read_field_docstrings(settings_class)
        defaults = {field.name: field.default for field in dataclasses.fields(settings_class)}
        for name in names or defaults:
            flag, help = f"--{name.replace('_', '-')}", docstrings.get(name, "")
            info = get_type_info(get_annotations(settings_class)[name])
            if isinstance(info, msgspec.inspect.BoolType):
                self.add_switch(flag, help, default=None)
                continue
            if defaults[name] not in (None, ()):
                precedence = f"{overridden_by}'s value, or else " if overridden_by else ""
                help += f" By default {precedence}{defaults[name]}."
            arity: Arity = "one"
            if isinstance(info, msgspec.inspect.VarTupleType):
                arity, info = "repeated", info.item_type
            metavar = format_choices(info.values) if isinstance(info, msgspec.inspect.LiteralType) else None
            self.add_flag(flag, help, _FIELD_CONVERTERS.get(type(info), str), arity=arity, metavar=metavar)

    def parse_tokens(self, tokens: Sequence[str]) -> argparse.Namespace:
        """Parse a command line. Flags may be spelled with underscores, and values may start with a hyphen."""
        normalized: list[str] = []
        for token in tokens:
            name, equals, value = token.partition("=")
            flag = name.replace("_", "-")
            if flag in self._flags:
                normalized.append(flag + equals + value)
            elif normalized and self._flags.get(normalized[-1]) in ("one", "repeated"):
                normalized[-1] += f"={token}"
            elif _FLAG_PATTERN.fullmatch(name):
                # Before parsing, since argparse would first report a misspelled required flag as missing.
                flag = flag.lstrip("-")
                hint = suggest_name(f"--{flag}", self._flags) or f"see `{self.prog} --help`"
                self.error(f"unknown flag {name!r}; {hint}")
            else:
                normalized.append(token)
        if self.get_default("command_line"):  # a command asks for it by setting a default
            self.set_defaults(command_line=shlex.join([*self.prog.split(), *tokens]))
        arguments, extra_tokens = self.parse_known_args(normalized)
        if extra_tokens:
            hint = f"quote a value that contains spaces, or see `{self.prog} --help`"
            self.error(f"unexpected argument {extra_tokens[0]!r}; {hint}")
        return arguments

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def get_field_values(arguments: argparse.Namespace, settings_class: type) -> Table:
    """The flags that were given, among those that are named as fields of `settings_class`."""
    return drop_unset({x.name: getattr(arguments, x.name, None) for x in dataclasses.fields(settings_class)})


def format_choices(choices: Iterable[object]) -> str:
    return "{" + ",".join(map(str, choices)) + "}"


def _read_field_docstrings(settings_class: type) -> dict[str, str]:
    """The string literal under each field. Python discards these, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(settings_class)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                docstrings[name] = " ".join(docstring.split())
    return docstrings
