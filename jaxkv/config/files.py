"""Reads users' text files, and the TOML and JSON configs among them."""

import contextlib
import io
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from jaxkv.config.json_text import decode_json
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source, list_presets, resolve_source, suggest_path
from jaxkv.config.validation import Table, parse_table
from jaxkv.errors import JaxkvError, create_unknown_name_error

FORMAT_VERSION = 1
MAX_CONFIG_BYTES = 16 * 2**20
_TOP_LEVEL_KEYS = ("format_version", "model", "train", "generation", "tokenizer")


@contextlib.contextmanager
def open_text(path: Path, stream: BinaryIO | None = None) -> Iterator[TextIO]:
    """Open a UTF-8 file, or decode its `stream`, without a byte-order mark or Windows line endings."""
    try:
        with io.TextIOWrapper(stream or path.open("rb"), "utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise JaxkvError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_config(source: Source) -> ModelConfig:
    """The model config of a preset (`"tiny-gqa"`), a TOML file or a jaxkv directory."""
    return parse_table(ModelConfig, read_tables(source).get("model", {}), "[model]")


def read_tables(source: Source) -> Table:
    """The contents of a preset, a TOML file or a jaxkv directory's config."""
    if (path := resolve_source(source).toml_path) is None:
        hint = suggest_path(source, tuple(list_presets())) or f" ({', '.join(list_presets())})"
        raise JaxkvError(f"{source} is not a .toml file, a jaxkv directory or a preset{hint}")
    try:
        tables = parse_toml(_read_config_text(path), path)
    except tomllib.TOMLDecodeError as error:
        raise JaxkvError(f"{path} is not valid TOML: {error}") from None
    if tables.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise JaxkvError(
            f"{path} has format_version {tables['format_version']!r}, and this jaxkv reads version "
            f"{FORMAT_VERSION}: upgrade jaxkv"
        )
    for key in tables:
        if key in ModelConfig.__dataclass_fields__:
            raise JaxkvError(f"{path}: {key} belongs under a [model] heading")
        if key not in _TOP_LEVEL_KEYS:
            raise create_unknown_name_error(f"table in {path}:", key, _TOP_LEVEL_KEYS)
    return tables


def parse_toml(text: str, subject: object) -> Table:
    """As `tomllib.loads`, but a value beyond Python's limits is a JaxkvError that names `subject`."""
    try:
        tables = tomllib.loads(text)
        repr(tables)  # a hexadecimal integer parses at any length, and would fail in an error message
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise JaxkvError(f"{subject} is nested too deeply") from None
    except ValueError:
        limit = sys.get_int_max_str_digits()
        raise JaxkvError(f"{subject} is not valid TOML: it has an integer of over {limit:,} digits") from None
    return tables


def read_json(path: Path) -> Table:
    """The object in a JSON config."""
    parsed = decode_json(_read_config_text(path), str(path))
    if not isinstance(parsed, dict):
        raise JaxkvError(f"{path} must hold a JSON object")
    return parsed


def _read_config_text(path: Path) -> str:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise JaxkvError(f"{path} is over {MAX_CONFIG_BYTES // 2**20} MiB, too large for a config")
    with open_text(path) as file:
        return file.read()
