"""Reads prompts: the lines of a text file, or the records of a file in another data format."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from jaxkv.config.generation import Settings
from jaxkv.config.validation import Table, drop_unset
from jaxkv.data.directories import select_files
from jaxkv.data.formats import describe_fields, get_format, read_lines, read_records, reject_misnamed_records
from jaxkv.data.reader import log_summary
from jaxkv.errors import JaxkvError
from jaxkv.reporting.logs import logger

MAX_FILE_BYTES = 2**30
_SETTING_NAMES = frozenset(field.name for field in dataclasses.fields(Settings))


def read_prompts(path: Path, text_field: str | None = None) -> list[Table]:
    """One request per line or record: its `"prompt"`, and optionally an `"id"` and sampling settings.

    Args:
        text_field: The field that holds the prompt, by default `"prompt"`. If it is given, and in any
            table, fields that are not settings are ignored. Otherwise they are kept, to be rejected later.
    """
    selection = select_files([path], "test")
    if sum(file.stat().st_size for file in selection.files) > MAX_FILE_BYTES:
        raise JaxkvError(f"{path} is over {MAX_FILE_BYTES // 2**30} GiB: split it")
    prompts = [prompt for file in selection.files for prompt in _read_file(file, text_field)]
    if not prompts:
        raise JaxkvError(f"{path} holds no prompts")
    is_text = all(get_format(file) == "text" for file in selection.files)
    unit = "prompts" if is_text else f"prompts (field {text_field or 'prompt'!r})"
    log_summary({unit: len(prompts)}, selection)
    return prompts


def _read_file(path: Path, text_field: str | None) -> Iterator[Table]:
    file_format, field = get_format(path), text_field or "prompt"
    if file_format == "text":
        for index, line in enumerate(read_lines(path)):
            if index == 0:
                reject_misnamed_records(path, line, field, text_field is not None)
            yield {"prompt": line}
        return
    ignored_names: set[str] = set()
    for record, location in read_records(path, field, all_fields=True):
        if isinstance(record, str):
            record = {field: record}
        if not isinstance(record, dict) or record.get(field) is None:
            raise JaxkvError(
                f"{location} must be a string, or an object with a {field!r}{describe_fields(record)}: "
                "set text_field to the prompt's key"
            )
        prompt = record.pop(field)
        if text_field or not file_format.startswith("JSON"):
            ignored_names |= record.keys() - {"id", *_SETTING_NAMES}
            record = drop_unset({name: record[name] for name in record.keys() - ignored_names})
        if file_format == "CSV":
            record = {name: _parse_cell(name, cell) for name, cell in record.items() if cell}
        # pandas stores an integer column that has blank cells as floats.
        integers = {
            k: int(x) for k, x in record.items() if k != "id" and isinstance(x, float) and x.is_integer()
        }
        yield {"prompt": prompt} | record | integers
    if ignored_names:
        logger.info(f"{path}: ignored {', '.join(sorted(map(repr, ignored_names)))}, which are not settings")


def _parse_cell(name: str, cell: str) -> object:
    """A setting is written as in JSON, except that a string needs no quotes."""
    if name != "id":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell)
    return cell
