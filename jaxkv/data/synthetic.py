"""Generates token sequences that can be predicted only by recalling their first half.

Associative recall has key-value pairs, and then each key again, followed by its value. Sequence copy has
random tokens, and then the same tokens again. A sequence is a hash of its seed, so that a run's identity
does not depend on NumPy's version.
"""

import numpy as np

from jaxkv.config.training import TrainConfig
from jaxkv.data.corpus import Corpus
from jaxkv.data.dataset import SequenceDataset, hash_uint64, permute_indices
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.errors import JaxkvError
from jaxkv.storage.hashing import hash_arrays

_TOKENS_PER_PAIR = 4  # a key and its value, each twice
_MIN_PAIRS, _MIN_PERIOD = 2, 3
_MAX_SEQUENCES, _MAX_TOKENS, _MAX_CONTEXT = 2**16, 2**23, 2**14


def count_pairs(context: int, vocab_size: int) -> int:
    """The number of key-value pairs in a sequence of at most `context` tokens."""
    pair_count = context // _TOKENS_PER_PAIR
    if not _MIN_PAIRS <= pair_count <= vocab_size // 2 or context > _MAX_CONTEXT:
        raise JaxkvError(
            f"associative recall needs a context between {_MIN_PAIRS * _TOKENS_PER_PAIR} and twice "
            f"vocab_size ({vocab_size:,}), and at most {_MAX_CONTEXT:,}, not {context:,}"
        )
    return pair_count


def generate_pairs(seeds: np.ndarray, pair_count: int, vocab_size: int) -> np.ndarray:
    """[seeds, pair_count, 2]: distinct keys from the lower half of the vocabulary, values from the upper."""
    key_count = vocab_size // 2
    keys = _sample_distinct(_split_seeds(seeds, 2)[:, 0], pair_count, key_count)
    values = _split_seeds(_split_seeds(seeds, 2)[:, 1], pair_count) % (vocab_size - key_count)
    return np.stack([keys, key_count + values.astype(np.int64)], -1)


def generate_recall_sequences(
    seeds: np.ndarray, pair_count: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the loss mask of sequences that repeat their pairs in a random order."""
    pairs = generate_pairs(seeds, pair_count, vocab_size)
    order = _split_seeds(_split_seeds(seeds, 3)[:, 2], pair_count).argsort(1)
    tokens = np.hstack([pairs, np.take_along_axis(pairs, order[..., None], 1)]).reshape(len(seeds), -1)
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    return tokens, (positions >= 2 * pair_count) & (positions % 2 == 1)


def generate_copy_sequences(
    seeds: np.ndarray, context: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the loss mask of sequences whose second half equals the first."""
    if not 2 <= context <= _MAX_CONTEXT:
        raise JaxkvError(f"sequence copy needs a context between 2 and {_MAX_CONTEXT:,}, not {context:,}")
    tokens = np.tile(_split_seeds(seeds, context // 2) % vocab_size, 2).astype(np.int64)
    return tokens, np.broadcast_to(np.arange(tokens.shape[1]) >= context // 2, tokens.shape)


def generate_periodic_sequences(
    seeds: np.ndarray, length: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the loss mask of sequences that repeat distinct tokens with a random period."""
    token_seeds, period_seeds = _split_seeds(seeds, 2).T
    periods = _MIN_PERIOD + (period_seeds[:, None] % (length // 2 - _MIN_PERIOD + 1)).astype(np.int64)
    patterns, positions = _sample_distinct(token_seeds, length // 2, vocab_size), np.arange(length)
    # The period is unknown until the first token has recurred.
    return np.take_along_axis(patterns, positions % periods, 1), positions > periods


def generate_corpus(train: TrainConfig, tokenizer: Tokenizer | None, vocab_size: int) -> Corpus:
    context = train.sequence_length
    seeds = np.arange(min(_MAX_SEQUENCES, _MAX_TOKENS // context), dtype=np.uint64)
    val_seeds, train_seeds = np.split(seeds, [max(1, int(len(seeds) * train.val_fraction))])
    if train.synthetic_data == "sequence-copy":
        splits = [generate_copy_sequences(x, context, vocab_size) for x in (train_seeds, val_seeds)]
    else:  # half of the training sequences are periodic, which speeds up learning
        pair_count = count_pairs(context, vocab_size)
        recall = generate_recall_sequences(train_seeds[::2], pair_count, vocab_size)
        periodic = generate_periodic_sequences(train_seeds[1::2], pair_count * _TOKENS_PER_PAIR, vocab_size)
        tokens, loss_mask = map(np.vstack, zip(recall, periodic, strict=True))
        splits = [(tokens, loss_mask), generate_recall_sequences(val_seeds, pair_count, vocab_size)]
    train_set, val_set = (_create_dataset(*split, context) for split in splits)
    return Corpus(tokenizer, train_set, val_set, False, hash_arrays([train_set.tokens, val_set.tokens]))


def _create_dataset(tokens: np.ndarray, loss_mask: np.ndarray, context: int) -> SequenceDataset:
    count, length = tokens.shape
    return SequenceDataset(
        tokens.astype(np.uint32).ravel(),
        context,
        offsets=np.arange(count + 1) * length,
        lengths=np.full(count, length),
        loss_mask=loss_mask.ravel(),
    )


def _split_seeds(seeds: np.ndarray, count: int) -> np.ndarray:
    """[seeds, count] pseudorandom uint64 values. A column does not depend on `count`."""
    return hash_uint64(hash_uint64(seeds)[:, None] + np.arange(count, dtype=np.uint64))


def _sample_distinct(seeds: np.ndarray, count: int, limit: int) -> np.ndarray:
    """[seeds, count] integers below `limit`, without replacement for each seed."""
    indices = np.tile(np.arange(count), len(seeds))
    return permute_indices(indices, limit, seeds.repeat(count)).reshape(len(seeds), count)
