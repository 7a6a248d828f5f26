"""Tokenizes data in memory, and divides it into the sequences that are evaluated independently."""

import contextlib
import dataclasses
from typing import Annotated, Self

import numpy as np
from jaxtyping import Bool, Int
from msgspec import Meta
from numpy.lib.stride_tricks import sliding_window_view

from jaxkv.config.validation import validate_value
from jaxkv.data.reader import Data, DataReader, describe_data
from jaxkv.data.tokenization import (
    SEPARATOR,
    BatchTokenizer,
    TokenBatch,
    find_line_starts,
    get_separator_id,
    limit_tokens,
    truncate_records,
)
from jaxkv.data.tokenizers import get_bos_ids
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM

AtLeastTwo = Annotated[int, Meta(ge=2, le=2**40)]


@dataclasses.dataclass(frozen=True)
class TokenSequences:
    """Indexable as an array [sequences, tokens], without the memory that its padding would take."""

    suffixes: np.ndarray  # a strided view of the text, starting at each token
    starts: np.ndarray
    bos_ids: list[int]
    is_documents: bool  # whether each sequence is a line or a record, rather than a slice of one text
    loss_mask: np.ndarray | None = None  # for records: whether each token of the text is a target

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), len(self.bos_ids) + self.suffixes.shape[1]

    def __getitem__(self, indices: np.ndarray) -> Int[np.ndarray, "sequences tokens"]:
        body = self.suffixes[self.starts[indices]]
        return np.hstack([np.full((len(body), len(self.bos_ids)), self.bos_ids, np.int32), body])

    @classmethod
    def from_array(
        cls, tokens: Int[np.ndarray, "sequences n"], target_mask: Bool[np.ndarray, "sequences n-1"]
    ) -> Self:
        """Documents that are already padded to one length. `target_mask` covers all tokens but the first."""
        suffixes = sliding_window_view(tokens.ravel(), tokens.shape[1])
        starts = np.arange(len(tokens)) * tokens.shape[1]
        return cls(suffixes, starts, [], True, np.pad(target_mask, [(0, 0), (1, 0)]).ravel())

    def get_target_mask(self, indices: np.ndarray, width: int) -> Bool[np.ndarray, "sequences width"]:
        """Whether each token after the first is a target. Past a sequence's length it is arbitrary."""
        if self.loss_mask is None:
            return np.ones((len(indices), width), bool)
        return self.loss_mask.take(self.starts[indices, None] + 1 + np.arange(width), mode="clip")


def read_sequences(
    lm: LM, data: Data, context: int, max_tokens: int | None, reader: DataReader
) -> tuple[TokenSequences, Int[np.ndarray, " sequences"]]:
    """The first `max_tokens` of `data` as sequences, and their lengths.

    The sequences are consecutive, and the last one is padded. With `reader.lines`, each line is a sequence.
    So is each chat record, truncated to `context`; the first is used even if it exceeds `max_tokens`.
    """
    validate_context(context, lm.config.max_context)
    max_tokens = validate_value("max_tokens", max_tokens, AtLeastTwo | None)
    tokens, batches = _read_batches(lm, data, max_tokens, reader)
    masks = [batch.loss_mask for batch in batches if batch.loss_mask is not None]
    if masks:
        sizes = np.concatenate([batch.record_sizes for batch in batches if batch.record_sizes is not None])
        starts, lengths = truncate_records(sizes, context, describe_data(data))
        count = max(1, (lengths.cumsum() <= max_tokens).sum()) if max_tokens else None
        starts, lengths, bos_ids = starts[:count], lengths[:count], []
    else:
        if len(tokens := tokens[:max_tokens]) < 2:
            problem = "too short: a loss needs two tokens" if len(tokens) else "empty"
            raise JaxkvError(f"{describe_data(data)} is {problem}")
        bos_ids = get_bos_ids(lm.tokenizer)
        starts, lengths = _divide_text(tokens, context, len(bos_ids), reader.lines)
    _replace_separators(lm, tokens)
    width = lengths.max() - len(bos_ids)
    suffixes = sliding_window_view(np.pad(tokens, (0, width)), width)
    loss_mask = np.concatenate(masks) if masks else None
    return TokenSequences(suffixes, starts, bos_ids, reader.lines or bool(masks), loss_mask), lengths


def read_tokens(lm: LM, data: Data, max_tokens: int, reader: DataReader) -> Int[np.ndarray, " tokens"]:
    """The first `max_tokens` of `data` as one array, with a separator token between documents."""
    tokens = _read_batches(lm, data, max_tokens, reader)[0][:max_tokens]
    _replace_separators(lm, tokens)
    return tokens


def validate_context(context: int, limit: int) -> int:
    if (context := validate_value("context", context, AtLeastTwo)) > limit:
        raise JaxkvError(f"a context of {context} exceeds the model's limit of {limit}")
    return context


def _read_batches(
    lm: LM, data: Data, max_tokens: int | None, reader: DataReader
) -> tuple[np.ndarray, list[TokenBatch]]:
    """Whole batches that cover `max_tokens`, preceded by their concatenated ids."""
    encoder = BatchTokenizer(lm.tokenizer, lm.config.vocab_size)
    with contextlib.closing(reader.read_batches(data)) as data_batches:
        stream = encoder.encode_masked(data_batches, reader.lines)
        batches = list(limit_tokens(stream, max_tokens) if max_tokens else stream)
    return np.concatenate([np.zeros(0, np.int32), *(batch.ids for batch in batches)]), batches


def _replace_separators(lm: LM, tokens: np.ndarray) -> None:
    if SEPARATOR in tokens:
        tokens[tokens == SEPARATOR] = get_separator_id(lm.tokenizer)


def _divide_text(
    tokens: np.ndarray, context: int, bos_count: int, lines: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The start index in `tokens` of each sequence, and its length with BOS."""
    if lines:
        bounds = np.union1d(find_line_starts(tokens, context), [len(tokens) - 1])
        return bounds[:-1] + bos_count, np.diff(bounds) + 1
    # Without BOS, a last token that is alone in its sequence is not predicted.
    starts = np.arange(0, len(tokens) + bos_count - 1, size := context - bos_count)
    return starts, np.minimum(len(tokens) - starts, size) + bos_count
