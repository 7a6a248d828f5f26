"""Splits tokens into training sequences, in an order that depends only on the seed and the step."""

import dataclasses

import numpy as np

_FEISTEL_ROUNDS = 4


@dataclasses.dataclass(frozen=True)
class SequenceDataset:
    """Continuous text in sequences of `context` tokens or, with `offsets`, one per line or record."""

    tokens: np.ndarray  # memory-mapped
    context: int
    separator_id: int = 0  # stored in `tokens` as the maximum value of the dtype
    offsets: np.ndarray | None = None  # sequence i is tokens[offsets[i] : offsets[i + 1] + 1]
    subset: range | None = None  # with `offsets`: this split's range in a fixed permutation of the sequences
    bos_id: int | None = None  # replaces each sequence's first token, which is never a target
    lengths: np.ndarray | None = None  # for records: sequence i is the first lengths[i] tokens at offsets[i]
    loss_mask: np.ndarray | None = None  # for records: whether each of `tokens` is a target of the loss

    def __len__(self) -> int:
        if self.offsets is None:
            return -(-(len(self.tokens) - 1) // self.context)
        return len(self.offsets) - 1 if self.subset is None else len(self.subset)

    def split(self, val_fraction: float) -> tuple["SequenceDataset", "SequenceDataset"]:
        """Training and validation sets. The latter is the end of a continuous text, or shuffled lines."""
        replace = dataclasses.replace
        if self.offsets is None:
            end = int(len(self.tokens) * (1 - val_fraction))
            return replace(self, tokens=self.tokens[:end]), replace(self, tokens=self.tokens[end:])
        end = min(int(len(self) * (1 - val_fraction)), len(self) - 1)
        return replace(self, subset=range(end)), replace(self, subset=range(end, len(self)))

    def get_shuffled(self, start: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """As `get_batch`, for `count` items from `start` in training order. An epoch is a permutation."""
        epochs, epoch_indices = np.divmod(start + np.arange(count), len(self))
        keys = hash_uint64((epochs.astype(np.uint64) << 32) + seed)
        indices = permute_indices(epoch_indices, len(self), keys)
        if self.offsets is not None:
            return self.get_batch(indices)
        # Each epoch also shifts the sequence boundaries.
        shifts = (keys % self.context).astype(np.int64)
        starts = (indices * self.context + shifts) % (len(self.tokens) - self.context)
        return self._read_batch(starts, np.full(count, self.context))

    def get_evenly_spaced_indices(self, max_count: int) -> np.ndarray:
        """Evenly spaced indices of at most `max_count` sequences."""
        count = min(max_count, len(self))
        return np.arange(count) * len(self) // count

    def get_batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of these sequences, [sequences, context + 1], and the loss mask of all but the first."""
        return self._read_batch(*self._locate_sequences(indices))

    def get_sequences(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `get_batch`, but with each sequence's length minus one instead of its loss mask."""
        starts, counts = self._locate_sequences(indices)
        return self._read_batch(starts, counts)[0], counts.astype(np.int32)

    def _locate_sequences(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The index of each sequence's first token, and the number of tokens after it."""
        if self.offsets is None:
            starts = indices * self.context
            return starts, np.minimum(len(self.tokens) - 1 - starts, self.context)
        if self.subset is not None:
            keys = np.zeros(len(indices), np.uint64)
            indices = permute_indices(indices + self.subset.start, len(self.offsets) - 1, keys)
        starts = self.offsets[indices]
        counts = self.offsets[indices + 1] - starts if self.lengths is None else self.lengths[indices] - 1
        return starts, counts

    def _read_batch(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions = starts[:, None] + np.arange(self.context + 1)
        stored = self.tokens.take(positions, mode="clip")
        tokens = np.where(stored == np.iinfo(stored.dtype).max, self.separator_id, stored)
        if self.bos_id is not None:
            tokens = np.insert(tokens[:, 1:], 0, self.bos_id, axis=1)
        loss_mask = np.arange(self.context) < counts[:, None]
        if self.loss_mask is not None:
            loss_mask &= self.loss_mask.take(positions[:, 1:], mode="clip")
        return tokens.astype(np.int32), loss_mask


def permute_indices(indices: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Map each index through the pseudorandom permutation of range(count) that its key selects.

    The permutation is never materialized: it is a Feistel network over `2 * half_bits` bits, with cycle
    walking for the results that are not below `count`.
    """
    half_bits = max(1, -(-(count - 1).bit_length() // 2))
    mask = (1 << half_bits) - 1
    values, pending = indices.astype(np.uint64), np.arange(len(indices))
    while len(pending):
        left, right, key = values[pending] >> half_bits, values[pending] & mask, keys[pending]
        for round_index in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (hash_uint64(key + right + (round_index << 40)) & mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def hash_uint64(x: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
