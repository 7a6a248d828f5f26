"""Tokenizes data once, batch by batch, into cached files that are then memory-mapped."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path

import numpy as np

from jaxkv.config.training import TrainConfig
from jaxkv.config.validation import Table
from jaxkv.data.chat_template import add_default_template
from jaxkv.data.dataset import SequenceDataset
from jaxkv.data.formats import get_format_suffix
from jaxkv.data.reader import Data, DataReader, describe_data, list_data_files
from jaxkv.data.tokenization import (
    BatchTokenizer,
    TokenBatch,
    find_line_starts,
    get_separator_id,
    limit_tokens,
    truncate_records,
)
from jaxkv.data.tokenizers import (
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    Tokenizer,
    get_tokenizer_fingerprint,
)
from jaxkv.errors import JaxkvError
from jaxkv.reporting.logs import logger
from jaxkv.storage.eviction import lease_cache_entry, trim_cache
from jaxkv.storage.files import create_staging_directory, get_cache_directory
from jaxkv.storage.hashing import hash_file, hash_json
from jaxkv.storage.io_errors import report_io_errors

FORMAT_VERSION = 2
_METADATA_FILE, _CHECKSUM_FILE = "metadata.json", "checksum"
_MIN_STREAM_TOKENS = 2**24
_CONTEXT_ALIGNMENT = 128  # the attention kernels' block size
_UNFITTED_TOKENIZER = CharTokenizer("")


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer | None
    train: SequenceDataset
    val: SequenceDataset
    has_separators: bool  # whether a separator token divides it into documents
    fingerprint: str  # of the tokens, so it does not depend on line endings or a byte-order mark
    stop_ids: tuple[int, ...] = ()  # the special tokens that end its documents and replies


def read_corpus(
    data: Data,
    val_data: Data | None,
    train: TrainConfig,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    max_record_context: int | None = None,
) -> Corpus:
    """Tokenize `data`, or reuse its cached tokens. An empty `CharTokenizer` is fitted to the data.

    Args:
        max_record_context: If given, chat and tokenized records get a context that fits the longest of them,
            up to this limit, instead of `train.context`.
    """
    splits = {"train": data} | ({} if val_data is None else {"val": val_data})
    cache_directory = get_cache_directory() / "tokens"
    with report_io_errors("tokenize the data"), contextlib.ExitStack() as stack:
        if key := _compute_cache_key(splits, train, tokenizer, vocab_size):
            lease_cache_entry(cache_directory / key)
        if key and _is_intact(directory := cache_directory / key):
            for name, counts in _read_metadata(directory)["counts"].items():
                _create_reader(name, train).log_cached_summary(splits[name], counts)
        else:
            directory = stack.enter_context(create_staging_directory(cache_directory))
            encoder = BatchTokenizer(tokenizer, vocab_size, fit_vocabulary=tokenizer == _UNFITTED_TOKENIZER)
            _write_tokens(directory, splits, train, encoder)
            if key:  # otherwise it is deleted on exit, which leaves a memory map valid
                (directory / _CHECKSUM_FILE).write_text(_compute_checksum(directory))
                if not _is_intact(cache_directory / key):  # another process may have cached the same tokens
                    shutil.rmtree(cache_directory / key, ignore_errors=True)
                with contextlib.suppress(OSError):
                    directory = directory.rename(cache_directory / key)
                trim_cache()
        return _open_corpus(directory, splits, train, tokenizer, max_record_context)


def _create_reader(split_name: str, train: TrainConfig) -> DataReader:
    return DataReader(train.lines, train.text_field, "train" if split_name == "train" else "validation")


def _compute_checksum(directory: Path) -> str:
    paths = [*directory.glob("train.*"), *directory.glob("val.*"), directory / _METADATA_FILE]
    return hash_json({path.name: hash_file(path) for path in paths})


def _read_metadata(directory: Path) -> Table:
    return json.loads((directory / _METADATA_FILE).read_text())


def _is_intact(directory: Path) -> bool:
    try:
        return (directory / _CHECKSUM_FILE).read_bytes() == _compute_checksum(directory).encode()
    except OSError:
        return False


def _compute_cache_key(
    splits: dict[str, Data], train: TrainConfig, tokenizer: Tokenizer | None, vocab_size: int
) -> str | None:
    """None unless every split consists of regular files: an iterator or a pipe can be read only once."""
    contents = []
    for name, data in splits.items():
        files = list_data_files(data, _create_reader(name, train).split)
        if files is None or not all(path.is_file() for path in files):
            return None
        contents.append([(get_format_suffix(path), path.suffix, hash_file(path)) for path in files])
    fingerprint = get_tokenizer_fingerprint(tokenizer)
    template = None
    if isinstance(tokenizer, HuggingFaceTokenizer):
        template = tokenizer.pretrained.chat_template, tokenizer.pretrained.special_tokens_map
    options = train.text_field, train.lines and train.context, fingerprint, template, vocab_size
    return hash_json([FORMAT_VERSION, contents, options])


def _write_tokens(
    directory: Path, splits: dict[str, Data], train: TrainConfig, encoder: BatchTokenizer
) -> None:
    context, dtype = train.sequence_length, "uint16" if encoder.vocab_size < 2**16 else "uint32"
    counts = {}
    for name, data in splits.items():
        reader = _create_reader(name, train)
        with contextlib.closing(reader.read_batches(data)) as data_batches:
            batches = encoder.encode_masked(data_batches, train.lines)
            # A stream may be infinite, unless `epochs` counts passes over it.
            if _is_stream(data) and not train.epochs:
                token_count = max(_MIN_STREAM_TOKENS, 2 * train.steps * train.batch * context)
                batches = limit_tokens(batches, token_count)
            _write_split(directory / name, batches, dtype, train, describe_data(data))
        counts[name] = reader.counts
    content_files = [f"{name}.{kind}" for name in splits for kind in ("tokens", "mask", "records")]
    metadata = {
        "dtype": dtype,
        "counts": counts,
        "text": encoder.has_text,
        "documents": encoder.has_separators,
        "default_template": encoder.uses_default_template,
        "final_ids": sorted(encoder.final_ids),
        "characters": getattr(encoder.tokenizer, "characters", None),
        "fingerprint": hash_json(
            [hash_file(directory / name) for name in content_files if (directory / name).stat().st_size]
        ),
    }
    (directory / _METADATA_FILE).write_text(json.dumps(metadata))


def _is_stream(data: Data) -> bool:
    if isinstance(data, Mapping):  # splits by name
        return any(map(_is_stream, data.values()))
    return not isinstance(data, Sized | os.PathLike)


def _write_split(
    stem: Path, batches: Iterable[TokenBatch], dtype: str, train: TrainConfig, name: str
) -> None:
    with (
        stem.with_suffix(".tokens").open("wb") as token_file,
        stem.with_suffix(".bounds").open("wb") as offset_file,
        stem.with_suffix(".mask").open("wb") as mask_file,
        stem.with_suffix(".records").open("wb") as record_file,
    ):
        token_count = 0
        for ids, loss_mask, record_sizes in batches:
            if ids.max(initial=0) >= np.iinfo(dtype).max:
                raise JaxkvError(f'{name} has too many distinct characters: use tokenizer "byte"')
            token_file.write(ids.astype(dtype).data)
            if loss_mask is not None and record_sizes is not None:
                mask_file.write(loss_mask.data)
                record_file.write(record_sizes.data)
            elif train.lines:
                offset_file.write((token_count + find_line_starts(ids, train.sequence_length)).data)
            token_count += len(ids)
        if not (token_count or record_file.tell()):
            raise JaxkvError(f"{name} is empty")


def _open_corpus(
    directory: Path,
    splits: dict[str, Data],
    train: TrainConfig,
    tokenizer: Tokenizer | None,
    max_record_context: int | None,
) -> Corpus:
    metadata = _read_metadata(directory)
    context, has_separators = train.sequence_length, metadata["documents"]
    if tokenizer == _UNFITTED_TOKENIZER:
        tokenizer = (
            CharTokenizer(metadata["characters"], boundary=has_separators) if metadata["text"] else None
        )
    elif train.tokenizer == "byte":
        tokenizer = ByteTokenizer(boundary=has_separators)
    elif metadata["default_template"] and isinstance(tokenizer, HuggingFaceTokenizer):
        logger.info("the tokenizer has no chat template: using a plain one, which is saved with the model")
        tokenizer = add_default_template(tokenizer)
    separator_id = get_separator_id(tokenizer) if has_separators else 0
    record_sizes = {
        name: np.frombuffer((directory / f"{name}.records").read_bytes(), np.int64).reshape(-1, 2)
        for name in splits
    }
    if max_record_context and len(record_sizes["train"]):
        longest = max(int(sizes.max(initial=2)) for sizes in record_sizes.values()) - 1
        context = min(max_record_context, longest + -longest % _CONTEXT_ALIGNMENT)

    def open_split(name: str) -> SequenceDataset:
        def map_file(kind: str, dtype: str) -> np.ndarray:
            return np.asarray(np.memmap(directory / f"{name}.{kind}", dtype, "r"))

        if len(record_sizes[name]):
            starts, lengths = truncate_records(record_sizes[name], context + 1, describe_data(splits[name]))
            tokens, loss_mask = map_file("tokens", metadata["dtype"]), map_file("mask", "bool")
            offsets = np.append(starts, len(tokens))
            return SequenceDataset(
                tokens, context, separator_id, offsets, lengths=lengths, loss_mask=loss_mask
            )
        return SequenceDataset(
            map_file("tokens", metadata["dtype"]),
            context,
            separator_id,
            map_file("bounds", "int64") if train.lines else None,
            bos_id=tokenizer.bos_id if tokenizer else None,
        )

    dataset = open_split("train")
    train_set, val_set = (
        (dataset, open_split("val")) if "val" in splits else dataset.split(train.val_fraction)
    )
    _require_sequences(splits, dataset, train_set, val_set)
    stop_ids = metadata["final_ids"]
    if has_separators and tokenizer and separator_id in (tokenizer.eos_id, tokenizer.start_id):
        stop_ids.append(separator_id)  # a newline, the last resort as a separator, does not end a text
    return Corpus(tokenizer, train_set, val_set, has_separators, metadata["fingerprint"], tuple(stop_ids))


def _require_sequences(
    splits: dict[str, Data], dataset: SequenceDataset, train_set: SequenceDataset, val_set: SequenceDataset
) -> None:
    is_continuous = dataset.offsets is None
    has_sequence = len(train_set.tokens) > dataset.context if is_continuous else len(train_set)
    if not has_sequence or ("val" not in splits and not (val_set.tokens.size and len(val_set))):
        unit = "line" if dataset.lengths is None else "record"
        actual, required = (
            (f"{len(dataset.tokens):,} tokens", f"more than context ({dataset.context})")
            if is_continuous
            else (f"{len(dataset)} {unit}", f"at least two {unit}s")
        )
        raise JaxkvError(
            f"{describe_data(splits['train'])} is too short: it has {actual}, and training needs {required}, "
            "with a remainder for validation"
        )
    if not len(val_set):
        raise JaxkvError(f"{describe_data(splits['val'])} is too short to validate on")
