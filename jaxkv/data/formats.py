"""Streams the text or the records of one data file, which may be compressed."""

import contextlib
import functools
import io
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, TextIO, cast

from jaxkv.config.files import open_text
from jaxkv.data.chat_records import is_chat_record
from jaxkv.data.csv_records import read_csv_records
from jaxkv.errors import JaxkvError

type Format = Literal["text", "JSON Lines", "JSON", "CSV", "Parquet", "Arrow"]
# A value, and its location as the subject of an error message: "data.jsonl, line 3,".
type LocatedValue = tuple[object, str]

FORMATS: dict[str, Format] = {
    ".txt": "text", ".md": "text", ".rst": "text", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines",
    ".json": "JSON", ".csv": "CSV", ".tsv": "CSV", ".parquet": "Parquet", ".pq": "Parquet",
    ".arrow": "Arrow",
}  # fmt: skip
MAX_LINE_LENGTH = 2**28
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_UNSUPPORTED_SUFFIXES = (".tar", ".tgz", ".zip", ".7z", ".xz", ".xls", ".xlsx", ".ods", ".docx", ".pdf")
_GIT_LFS_HEADER = b"version https://git-lfs.github.com/spec/"
_ROWS_PER_BATCH = 128


def get_format_suffix(path: Path) -> str:
    """The lowercase suffix that precedes any compression suffix: ".csv" for data.CSV.gz."""
    return (Path(path.stem) if path.suffix.lower() in _CODECS else path).suffix.lower()


def get_format(path: Path) -> Format:
    """The format that the suffix names. A file with an unknown suffix, or with none, is text."""
    if (suffix := get_format_suffix(path)) in _UNSUPPORTED_SUFFIXES:
        raise JaxkvError(f"{path} is a {suffix} file: extract it, or save it as one of {', '.join(FORMATS)}")
    return FORMATS.get(suffix, "text")


@contextlib.contextmanager
def open_data_file(path: Path) -> Iterator[TextIO]:
    """Open a file as decompressed UTF-8 text."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(_open_binary(path))
        if codec := _CODECS.get(path.suffix.lower()):
            import pyarrow

            stack.enter_context(_translate_arrow_errors(path, codec))
            stream = io.BufferedReader(pyarrow.CompressedInputStream(stream, codec))
        yield stack.enter_context(open_text(path, stream))


def read_lines(path: Path) -> Iterator[str]:
    """The non-blank lines, without their surrounding whitespace."""
    with open_data_file(path) as file:
        yield from filter(None, map(str.strip, _iterate_lines(file, path)))


def read_records(path: Path, field: str, all_fields: bool = False) -> Iterator[LocatedValue]:
    """The records of a file that is not text. Without `all_fields`, one may have only `field`."""
    file_format = get_format(path)
    if file_format in ("Parquet", "Arrow"):
        yield from _read_columnar_file(path, field, all_fields)
        return
    with open_data_file(path) as file:
        if file_format == "CSV":
            yield from read_csv_records(_iterate_lines(file, path), field, path)
        elif cast(io.BufferedReader, file.buffer).peek().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            yield from _read_json_array(file, path)
        else:
            yield from _read_json_lines(file, path)


def reject_misnamed_records(path: Path, first_text: str, field: str, is_explicit: bool) -> None:
    """Raise if a file that its suffix makes text starts with a JSON record or a header that has `field`.

    A known text suffix is trusted unless the user has named the field.
    """
    name, line = re.escape(field), first_text.lstrip().partition("\n")[0]
    is_json = re.search(rf'^\[?\s*\{{(?=.*"{name}"\s*:)', line)
    is_header = is_explicit and re.search(rf'(?i)(^|[,;|\t])"?{name}"?([,;|\t]|$)', line)
    if (is_json or is_header) and (is_explicit or get_format_suffix(path) not in FORMATS):
        raise JaxkvError(
            f"{path} has records with the field {field!r}, but its name makes it plain text: "
            f"give it the suffix {'.jsonl' if is_json else '.csv or .tsv'}"
        )


def describe_fields(record: object) -> str:
    """A clause that lists the fields of `record` for an error message, or "" if it has none."""
    names = ", ".join(map(repr, record))[:200] if isinstance(record, Mapping) else ""
    return names and f" (it has {names})"


@contextlib.contextmanager
def _open_binary(path: Path) -> Iterator[io.BufferedReader]:
    with path.open("rb") as file:
        if file.peek().startswith(_GIT_LFS_HEADER):
            raise JaxkvError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")
        yield file


def _iterate_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise JaxkvError(f"{path}, line {number}, is over the limit of {MAX_LINE_LENGTH:,} characters")
        yield line


def _read_json_lines(file: TextIO, path: Path) -> Iterator[LocatedValue]:
    for number, line in enumerate(map(str.strip, _iterate_lines(file, path)), 1):
        if line:
            location = f"{path}, line {number},"
            try:
                record = json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise JaxkvError(
                    f"{location} is not one JSON record ({getattr(error, 'msg', 'nested too deeply')}): "
                    "the file must hold one record per line, or one array of records"
                ) from None
            except ValueError:
                digit_count = sys.get_int_max_str_digits()
                raise JaxkvError(f"{location} has an integer of over {digit_count:,} digits") from None
            yield record, location


def _read_json_array(file: TextIO, path: Path) -> Iterator[LocatedValue]:
    import ijson

    number, stream = 0, SimpleNamespace(read=lambda size: file.read(size).encode())
    try:
        for number, record in enumerate(ijson.items(stream, "item", use_float=True), 1):
            yield record, f"{path}, record {number},"
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        hint = "; NaN and integers over 64 bits need JSON Lines" * ("char" in cause or "overflow" in cause)
        raise JaxkvError(
            f"{path}, record {number + 1}, is not valid in a JSON array: {cause}{hint}"
        ) from None


def _read_columnar_file(path: Path, field: str, all_fields: bool) -> Iterator[LocatedValue]:
    import pyarrow.parquet

    with _open_binary(path) as file, _translate_arrow_errors(path, get_format(path)):
        if get_format(path) == "Arrow":
            batches = pyarrow.ipc.open_stream(file)
        else:  # with these options, a large row group is read page by page
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            names = parquet.schema_arrow.names
            has_only_text = field in names and not is_chat_record(dict.fromkeys(names))
            has_only_text = has_only_text and not pyarrow.types.is_nested(
                parquet.schema_arrow.field(field).type
            )
            columns = [field] if has_only_text and not all_fields else None
            batches = parquet.iter_batches(_ROWS_PER_BATCH, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((row, f"{path}, record {number},") for number, row in enumerate(rows, 1))


@contextlib.contextmanager
def _translate_arrow_errors(path: Path, format_name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # a system call failed, and the file may be intact
            raise
        raise JaxkvError(f"{path} is not a valid {format_name} file: {error}") from None
