"""Splits a conversion's data into training sequences (calibration and distillation) and validation ones."""

import dataclasses

import numpy as np
from jaxtyping import Int

from jaxkv.data.builtin_text import get_encodable_text
from jaxkv.data.directories import Split
from jaxkv.data.reader import Data, DataReader, describe_data
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.sequences import TokenSequences, read_sequences
from jaxkv.lm import LM

_CALIBRATION_POOL_TOKENS = 2**18  # calibration samples its sequences from this many leading tokens

type Sequences = Int[np.ndarray, "sequences n"]


@dataclasses.dataclass(frozen=True)
class ConversionData:
    val_sequences: Sequences
    val_lengths: Int[np.ndarray, " sequences"]
    train_sequences: Sequences

    @property
    def val_target_count(self) -> int:
        """The number of predicted tokens: all but the first of each sequence."""
        return int((self.val_lengths - 1).sum())

    def sample_train_sequences(self, token_count: int) -> Sequences:
        """About `token_count` tokens, in evenly spaced sequences so that they vary in topic."""
        length = self.train_sequences.shape[1]
        pool_size = min(len(self.train_sequences), -(-_CALIBRATION_POOL_TOKENS // length))
        count = min(pool_size, -(-token_count // length))
        return self.train_sequences[np.arange(count) * pool_size // count]


def read_conversion_data(
    lm: LM,
    data: Data | None,
    val_data: Data | None,
    reader: DataReader,
    context: int,
    val_tokens: int,
    train_tokens: int,
) -> ConversionData:
    """Tokenize only as much as both splits need. Without `val_data`, the start of `data` is held out."""

    def read_split(
        source: Data, split: Split, token_count: int, min_sequences: int
    ) -> tuple[TokenSequences, np.ndarray]:
        """The sequences and their lengths. A partial last sequence of a continuous text has no length."""
        min_tokens, split_reader = min_sequences * context, dataclasses.replace(reader, split=split)
        sequences, lengths = read_sequences(lm, source, context, max(token_count, min_tokens), split_reader)
        usable_lengths = lengths if sequences.is_documents else lengths[lengths == context]
        if len(usable_lengths) < min_sequences:
            raise JaxkvError(
                f"{describe_data(source)} is too short: it has {lengths.sum():,} tokens, and conversion "
                f"needs {min_tokens:,} at a context of {context:,}"
            )
        return sequences, usable_lengths

    def select_train_sequences(sequences: TokenSequences, lengths: np.ndarray, start: int) -> Sequences:
        indices = np.arange(start, len(lengths))
        if sequences.is_documents:  # each sequence includes the following documents, so skip overlapping ones
            distinct = np.unique(sequences.starts[indices] // sequences.shape[1], return_index=True)[1]
            indices = indices[distinct[: max(1, len(distinct) - 2)]]  # the last two may end in padding
        return sequences[indices][:, :context]

    data = [get_encodable_text(lm.tokenizer)] if data is None else data
    train_tokens = max(train_tokens, _CALIBRATION_POOL_TOKENS)
    if val_data is None:
        sequences, lengths = read_split(data, "train", val_tokens + train_tokens, 3)
        val_count = max(1, min((lengths.cumsum() <= val_tokens).sum(), len(lengths) // 3))
        train_sequences = select_train_sequences(sequences, lengths, val_count)
    else:
        sequences, lengths = read_split(val_data, "validation", val_tokens, 1)
        val_count = len(lengths)
        train_sequences = select_train_sequences(*read_split(data, "train", train_tokens, 2), 0)
    return ConversionData(sequences[np.arange(val_count)], lengths[:val_count], train_sequences)
