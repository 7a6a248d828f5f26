"""Versioned JSON records, such as the identity of the run that owns an output directory."""

import json
from collections.abc import Mapping
from pathlib import Path

from jaxkv.config.dtypes import FLOAT_DTYPES
from jaxkv.config.files import read_json
from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError
from jaxkv.storage.files import require_empty_directory, write_text
from jaxkv.storage.filesystem import path_exists
from jaxkv.storage.io_errors import report_io_errors

FORMAT_VERSION = 1
RUN_FILE = "run.json"


def write_record(path: Path, record: Mapping[str, object]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


def read_record(path: Path) -> Table | None:
    """The record without its `format_version`, or None if the file does not exist."""
    with report_io_errors("read", path):
        if not path_exists(path):
            return None
        record = read_json(path)
    if record.pop("format_version", None) != FORMAT_VERSION:
        raise JaxkvError(f"{path} is not of format_version {FORMAT_VERSION}, which this jaxkv reads")
    return record


def list_differences(identity: Table, stored: Table) -> list[str]:
    """The keys whose values differ between `identity`, once serialized, and a stored record."""
    requested = json.loads(json.dumps(identity))
    return [name for name in requested | stored if requested.get(name) != stored.get(name)]


def check_identity(path: Path, identity: Table) -> None:
    """Require that the record at `path` equals `identity`, or else that its directory is empty."""
    stored = read_record(path)
    if stored is None:
        require_empty_directory(path.parent, marker_name=path.name)
    elif names := list_differences(identity, stored):
        differences = ", ".join(_format_difference(x, stored.get(x), identity.get(x)) for x in names)
        raise JaxkvError(
            f"{path.parent} holds another {path.stem}, which differs in {differences}: "
            "choose a new output directory"
        )


def _format_difference(name: str, stored: object, requested: object) -> str:
    """Only numbers and dtypes are shown, since most other values are hashes."""
    if all(isinstance(value, int | float) or value in FLOAT_DTYPES for value in (stored, requested)):
        return f"{name} (stored {stored}, requested {requested})"
    return name
