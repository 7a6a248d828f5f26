"""A model's next-token loss on a text, computed through the cache so that its quantization counts."""

import dataclasses
import math
from typing import Annotated, Unpack

import numpy as np
from jaxtyping import Float, Int
from msgspec import Meta

from jaxkv.config.load_options import LoadKwargsWithoutContext
from jaxkv.config.sources import Source
from jaxkv.config.validation import TokenCount, validate_value
from jaxkv.data.reader import Data, DataReader, list_data_files
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.batch_losses import compute_batch_losses
from jaxkv.evaluation.sequences import AtLeastTwo, TokenSequences, read_sequences
from jaxkv.lm import LM
from jaxkv.loading import ensure_loaded

DEFAULT_CONTEXT = 1024
_POSITION_BIN_COUNT = 8


@dataclasses.dataclass(frozen=True)
class PositionLoss:
    """The mean loss of the tokens whose index in their sequence is in range(start, stop)."""

    start: int
    stop: int
    loss: float
    tokens: int


@dataclasses.dataclass(frozen=True)
class Evaluation:
    loss: float  # in nats per token
    perplexity: float
    tokens: int  # the number predicted: all but the first of each sequence, or the assistant's
    context: int
    prompt_tokens: int = 0
    by_position: tuple[PositionLoss, ...] = ()


def evaluate(
    model: LM | Source,
    data: Data,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    prompt_tokens: int | None = None,
    chunk: int | None = None,
    lines: bool = False,
    text_field: str = "text",
    progress: bool = False,
    **load_options: Unpack[LoadKwargsWithoutContext],
) -> Evaluation:
    """The mean next-token loss of `model` on `data`, split into consecutive, independent sequences.

    A chat record is one sequence, and only the assistant's tokens count.

    Args:
        model: An `LM`, or a source for `jaxkv.load`, with `load_options` such as `dtype` and `kv_dtype`.
        data: A file, a directory, or an iterable of texts, records or token arrays. Of several splits, the
            test split is read, or else the validation split.
        context: Tokens per sequence. The default is 1,024, or the model's limit if that is less.
        max_tokens: Read only this many tokens. The default is all.
        prompt_tokens: This many tokens at the start of each sequence are a prompt: they are cached, as by
            `LM.score`, and not counted.
        chunk: Tokens per step; 1 feeds them one by one, as decoding does. It changes only rounding.
        lines: Each line is a document.
        text_field: The field of a record that holds its text.
    """
    context = validate_value("context", context, AtLeastTwo | None)
    chunk = validate_value("chunk", chunk, TokenCount | None)
    prompt_tokens = validate_value("prompt_tokens", prompt_tokens, Annotated[int, Meta(ge=0)] | None) or 0
    if chunk and prompt_tokens:
        raise JaxkvError("chunk cannot be combined with prompt_tokens")
    list_data_files(data, "test")  # reports a missing file before the model is loaded
    lm = ensure_loaded(model, **load_options).extend_context(context)
    context = min(DEFAULT_CONTEXT, lm.config.max_context) if context is None else context
    sequences, lengths = read_sequences(lm, data, context, max_tokens, DataReader(lines, text_field, "test"))
    if prompt_tokens >= lengths.max():
        raise JaxkvError(
            f"prompt_tokens ({prompt_tokens:,}) leaves no token to predict: "
            f"the longest sequence has {lengths.max():,}, with a context of {context:,}"
        )
    sums, counts = np.zeros(lengths.max()), np.zeros(lengths.max(), int)  # by position
    for _, losses, is_target in compute_batch_losses(lm, sequences, lengths, chunk, prompt_tokens, progress):
        sums[1 : 1 + losses.shape[1]] += losses.sum(0, where=is_target)
        counts[1 : 1 + losses.shape[1]] += is_target.sum(0)
    if not counts.any():  # a record that was truncated to the context can end in masked tokens
        raise JaxkvError(f"no target token follows the first prompt_tokens ({prompt_tokens:,}) of a record")
    loss = float(sums.sum() / counts.sum())
    by_position = _bin_by_position(sums, counts, prompt_tokens)
    return Evaluation(loss, math.exp(min(loss, 700)), int(counts.sum()), context, prompt_tokens, by_position)


def compute_sequence_losses(
    lm: LM,
    sequences: TokenSequences | Int[np.ndarray, "sequences tokens"],
    lengths: Int[np.ndarray, " sequences"],
    progress: bool = False,
    prompt_tokens: int = 0,
) -> Float[np.ndarray, " sequences"]:
    """Each sequence's summed loss over its first `lengths` tokens, of which the first is not predicted."""
    if not isinstance(sequences, TokenSequences):
        sequences = TokenSequences.from_array(sequences, np.ones_like(sequences[:, 1:], bool))
    totals = np.zeros(len(lengths))
    for batch in compute_batch_losses(lm, sequences, lengths, None, prompt_tokens, progress):
        totals[batch.indices] = batch.losses.sum(1, where=batch.is_target)
    return totals


def _bin_by_position(sums: np.ndarray, counts: np.ndarray, first_position: int) -> tuple[PositionLoss, ...]:
    """Bins of equal width, without those that have no target."""
    bins, width = [], math.ceil((len(sums) - first_position) / _POSITION_BIN_COUNT)
    for start in range(first_position, len(sums), width):
        stop = min(start + width, len(sums))
        if count := int(counts[start:stop].sum()):
            bins.append(PositionLoss(start, stop, float(sums[start:stop].sum()) / count, count))
    return tuple(bins)
