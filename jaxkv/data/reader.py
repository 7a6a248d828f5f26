"""Streams files, texts, records and token arrays as batches of bounded size."""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxkv.config.sources import Source
from jaxkv.data.chat_records import get_format_fields, select_conversation
from jaxkv.data.directories import (
    FileSelection,
    Split,
    choose_split,
    describe_paths,
    find_split,
    select_files,
)
from jaxkv.data.formats import (
    describe_fields,
    get_format,
    open_data_file,
    read_lines,
    read_records,
    reject_misnamed_records,
)
from jaxkv.errors import JaxkvError
from jaxkv.reporting.logs import logger

# A file or directory; a list of `Path`s; an iterable of texts, of records or of token arrays, such as a
# `datasets.Dataset`; or such iterables by the name of their split.
Data = Source | Iterable[Source | Mapping[str, object] | ArrayLike]

_DEFAULT_FIELD, _CHAT_FIELD = "text", "chat"  # the second selects a chat format, whatever else a record has
_BATCH_SIZE, _CHUNK_SIZE = 2**18, 2**14  # in characters or tokens
# Tokenizers split before a space between two words, so ending a chunk there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class Record(dict[str, object]):
    """A record with its `location`, such as "data.jsonl, line 3,", as the subject of an error message."""

    def __init__(self, fields: Mapping[str, object], location: str) -> None:
        super().__init__(fields)
        self.location = location


class DataBatch(NamedTuple):
    items: list[str] | list[np.ndarray] | list[Record]  # records are those that `is_chat_record` accepts
    is_documents: bool  # if False, the items are consecutive chunks of one continuous text


@dataclasses.dataclass(frozen=True)
class DataReader:
    lines: bool = False  # each line of a text is a document
    text_field: str = _DEFAULT_FIELD  # the key of a record's text
    split: Split = "train"  # which to read, of data that has several
    # What the last `read_batches` read, by unit.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter, compare=False)

    def read_batches(self, data: Data) -> Generator[DataBatch]:
        """Stream `data`, and log a summary when it ends or the iterator is closed."""
        self.counts.clear()
        selection, file_count = _select_files(data, self.split), 0
        try:
            if selection is None:
                yield from self._read_items(self._iterate_items(data))
            else:
                for path in selection.files:
                    file_count += 1
                    yield from self._read_file(path)
        except GeneratorExit:
            files = selection and selection._replace(files=selection.files[:file_count])
            log_summary(self.counts, files, is_partial=True)
            raise
        log_summary(self.counts, selection)

    def log_cached_summary(self, data: Data, counts: Mapping[str, int]) -> None:
        """Log the summary of an earlier read of `data`, which gave `counts`."""
        log_summary(counts, _select_files(data, self.split))

    def _read_file(self, path: Path) -> Iterator[DataBatch]:
        if get_format(path) != "text":
            records = read_records(path, self.text_field)
            yield from self._read_items(itertools.starmap(self._parse_record, records))
            return
        for index, texts in enumerate(_group_by_size(read_lines(path) if self.lines else _read_chunks(path))):
            if index == 0:
                reject_misnamed_records(path, texts[0], self.text_field, self.text_field != _DEFAULT_FIELD)
            self.counts.update({"lines": len(texts)} if self.lines else {"characters": sum(map(len, texts))})
            yield DataBatch(texts, is_documents=self.lines)

    def _iterate_items(self, data: object) -> Iterator[str | np.ndarray | Record]:
        """The parsed items of data in memory."""
        if isinstance(data, Mapping) and any(find_split(str(name)) for name in data):  # a DatasetDict
            names = {name: find_split(name) or name for name in data}
            chosen = choose_split(set(names.values()), self.split, "the data")
            if len(matches := [name for name in names if names[name] == chosen]) > 1:
                raise JaxkvError(f"the data has several {chosen} splits: pass one of {', '.join(matches)}")
            logger.info(f"reading the split {matches[0]!r} of {', '.join(map(repr, names))}")
            if _select_files(data := data[matches[0]], None):
                raise JaxkvError(f"the split {matches[0]!r} is a path: pass it as the data")
        if hasattr(data, "columns") and hasattr(data, "__arrow_c_stream__"):  # a data frame or a table
            import pyarrow

            batches = pyarrow.table(data).to_batches(max_chunksize=1024)
            data = (row for batch in batches for row in batch.to_pylist())
        elif hasattr(data, "__array__") and np.asarray(data).dtype.kind in "iu":
            data = [np.asarray(data).reshape(-1)]
        if not isinstance(data, Iterable) or isinstance(data, bytes | Mapping):
            raise JaxkvError(f"data must be a path, or texts or token arrays, not a {type(data).__name__}")
        for number, item in enumerate(data, 1):
            location = f"item {number} of the data"
            is_record = isinstance(item, str | Mapping)
            yield self._parse_record(item, location) if is_record else _parse_token_array(item, location)

    def _read_items(self, items: Iterable[str | np.ndarray | Record]) -> Iterator[DataBatch]:
        for item_type, group in itertools.groupby(filter(len, items), type):
            if item_type is str:
                for texts in _group_by_size(cast(Iterator[str], group)):
                    yield DataBatch(_split_lines(texts) if self.lines else texts, is_documents=True)
            elif item_type is Record:
                for records in _group_by_size(cast(Iterator[Record], group), lambda x: len(repr(x))):
                    yield DataBatch(records, is_documents=True)
            else:
                chunks = (
                    ids[start : start + _BATCH_SIZE]
                    for ids in cast(Iterator[np.ndarray], group)
                    for start in range(0, len(ids), _BATCH_SIZE)
                )
                yield from (DataBatch(arrays, is_documents=False) for arrays in _group_by_size(chunks))

    def _parse_record(self, record: object, location: str) -> str | Record:
        """The text of `record`, which is "" if it is null, or else a chat record."""
        field, text, unit = self.text_field, record, "texts"
        if isinstance(record, Mapping):
            text, unit = record.get(field), f"records (field {field!r})"
            format_fields = get_format_fields(record)
            if isinstance(text, str):
                unit += f", not as chat records: text_field={_CHAT_FIELD!r} selects that" * bool(
                    format_fields
                )
            elif format_fields and field in (_DEFAULT_FIELD, _CHAT_FIELD, *format_fields):
                self.counts[f"chat or tokenized records ({', '.join(map(repr, format_fields))})"] += 1
                return Record(record, location)
            elif conversation := select_conversation(record, field):
                self.counts[f"chat records (field {field!r})"] += 1
                return Record(conversation, location)
            if text is None and field in record:
                text = ""
        if not isinstance(text, str):
            raise JaxkvError(
                f"{location} has no text under {field!r}{describe_fields(record)}: set text_field to its key"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise JaxkvError(f"{location} is not valid UTF-8 text") from None
        self.counts[unit if text else "empty records"] += 1
        return text.removeprefix("\ufeff").replace("\r\n", "\n")


def list_data_files(data: Data, split: Split | None = None) -> list[Path] | None:
    """The files of `split`, or of every split. None if `data` contains the texts or tokens themselves."""
    selection = _select_files(data, split)
    return None if selection is None else selection.files


def describe_data(data: Data, max_paths: int = 1) -> str:
    """The name of `data` in a message."""
    paths = _get_paths(data)
    return "the data" if paths is None else describe_paths(paths, max_paths)


def log_summary(counts: Mapping[str, int], selection: FileSelection | None, is_partial: bool = False) -> None:
    """Log what was read from which files. Plain texts and arrays in memory have nothing to report."""
    if selection is None and counts.keys() <= {"texts"}:
        return
    amounts = " and ".join(itertools.starmap(_format_count, counts.items())) or "nothing"
    source = f" from {describe_paths(selection.files)}" if selection else ""
    skipped = f"; skipped {describe_paths(selection.skipped)}" if selection and selection.skipped else ""
    logger.info(f"read {amounts}{source}{', and stopped there' * is_partial}{skipped}")


def _format_count(plural_unit: str, count: int) -> str:
    unit = re.sub(r"s\b", "", plural_unit, count=1) if count == 1 else plural_unit
    return f"{count:,} {unit}"


def _get_paths(data: object) -> list[Path] | None:
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    if isinstance(data, list | tuple) and data and all(isinstance(item, os.PathLike) for item in data):
        return list(map(Path, data))
    return None


def _select_files(data: object, split: Split | None) -> FileSelection | None:
    paths = _get_paths(data)
    return None if paths is None else select_files(paths, split)


def _parse_token_array(item: object, location: str) -> np.ndarray:
    with contextlib.suppress(ValueError):  # nested lists of unequal lengths
        ids = np.asarray(item)
        if ids.ndim == 1 and (not ids.size or ids.dtype.kind in "iu"):
            return ids
    raise JaxkvError(f"{location} is neither text nor a flat array of token ids")


def _read_chunks(path: Path) -> Iterator[str]:
    remainder = ""
    with open_data_file(path) as file:
        while text := file.read(_CHUNK_SIZE):
            text = remainder + text
            end = match.end() if (match := _UP_TO_LAST_WORD.match(text)) else len(text)
            chunk, remainder = text[:end], text[end:]
            yield chunk
    if remainder:
        yield remainder


def _split_lines(texts: list[str]) -> list[str]:
    """The non-blank lines of `texts`, without their surrounding whitespace."""
    return list(filter(None, map(str.strip, "\n".join(texts).split("\n"))))


def _group_by_size[T: Sized](items: Iterable[T], get_size: Callable[[T], int] = len) -> Iterator[list[T]]:
    """Lists of consecutive items, each closed once its total size reaches `_BATCH_SIZE`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        size += get_size(item)
        if size >= _BATCH_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group
