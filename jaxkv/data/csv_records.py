"""Parses CSV and TSV as spreadsheets save them: any common delimiter, and title rows above the header."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxkv.data.chat_records import is_chat_record
from jaxkv.errors import JaxkvError

# The first is not found in text. It is for a single column, where a comma need not be quoted.
_DELIMITERS = "\x1f,;\t|"
_HEADER_SEARCH_LINES = 20
_MAX_CELL_LENGTH = 2**26


class _Header(NamedTuple):
    names: list[str]
    line_count: int  # up to and including the header
    delimiter: str
    has_padding: bool  # whether a space follows each delimiter


def read_csv_records(lines: Iterator[str], field: str, path: Path) -> Iterator[tuple[dict[str, str], str]]:
    """Each non-blank row by column name, and its location. The cells of `field` are stripped."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not any(map(str.strip, first_lines)):
        return
    names, line_count, delimiter, has_padding = _find_header(first_lines, field, path)
    body = itertools.chain(first_lines[line_count:], lines)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=has_padding, strict=True)
    while True:
        location = f"{path}, line {line_count + rows.line_num + 1},"
        try:
            if (row := next(rows, None)) is None:
                return
        except csv.Error as error:
            raise JaxkvError(
                f"{location} is not valid CSV ({error}): quote a cell that has quotes, and double those"
            ) from None
        if not _count_values(row):
            continue
        if len(row) < len(names) or _count_values(row[len(names) :]):
            raise JaxkvError(
                f"{location} has {len(row)} cells, and the header has {len(names)}: "
                f"quote a cell that contains {delimiter!r} or a line break"
            )
        record = dict(zip(names, row, strict=False))
        if field in record:
            record[field] = record[field].strip()
        yield record, location


def _find_header(lines: list[str], field: str, path: Path) -> _Header:
    """The first row that names `field` or the columns of a chat format, under any delimiter."""
    headers = [header for delimiter in _DELIMITERS if (header := _match_header(lines, field, delimiter))]
    if not headers:
        first_line = next(filter(None, map(str.strip, lines)))
        raise JaxkvError(
            f"{path} has no header with a column {field!r} (its first line is {first_line[:200]!r}): "
            "set text_field to the name of the text's column"
        )
    header = min(headers, key=lambda header: (header.line_count, -len(header.names)))
    if header.names.count(field) > 1:
        raise JaxkvError(
            f"{path} has {header.names.count(field)} columns named {field!r}: rename all but one"
        )
    return header


def _match_header(lines: list[str], field: str, delimiter: str) -> _Header | None:
    rows, title_width = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    with contextlib.suppress(csv.Error):
        for row in rows:
            names = [cell.strip() for cell in row]
            if field not in names:
                names = [field if name.lower() == field.lower() else name.lower() for name in names]
            # A row under one that is nearly as wide is data, in which a cell happens to equal `field`.
            is_header = _count_values(row) >= 2 * title_width
            if is_header and (field in names or is_chat_record(dict.fromkeys(names))):
                while not names[-1]:
                    names.pop()
                return _Header(names, rows.line_num, delimiter, f"{delimiter} " in lines[rows.line_num - 1])
            title_width = max(title_width, _count_values(row))
    return None


def _count_values(cells: list[str]) -> int:
    return sum(bool(cell) and not cell.isspace() for cell in cells)
