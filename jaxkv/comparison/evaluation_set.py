"""The sequences on which every variant of a comparison is evaluated."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxkv.data.dataset import SequenceDataset
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.api import compute_sequence_losses
from jaxkv.evaluation.sequences import TokenSequences
from jaxkv.lm import LM


@dataclasses.dataclass(frozen=True)
class EvaluationSet:
    tokens: Int[np.ndarray, "sequences n"]
    lengths: Int[np.ndarray, " sequences"]
    # For records with a loss mask: whether each token after the first is a target.
    target_mask: Bool[np.ndarray, "sequences n-1"] | None = None

    @classmethod
    def from_dataset(cls, dataset: SequenceDataset, max_count: int) -> Self:
        """The sequences that a training run validates on."""
        indices = dataset.get_evenly_spaced_indices(max_count)
        tokens, target_mask = dataset.get_batch(indices)
        return cls(tokens, dataset.get_sequences(indices)[1] + 1, target_mask)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: slice) -> "EvaluationSet":
        return EvaluationSet(self.tokens[indices], self.lengths[indices], self._is_target[indices])

    def concatenate_tokens(self) -> Int[np.ndarray, " tokens"]:
        """The text without padding, and without each sequence's first token, which may be BOS."""
        return self.tokens[:, 1:][self._is_token]

    def count_targets(self, prompt_tokens: int) -> int:
        if not (count := int(self._is_target[:, max(0, prompt_tokens - 1) :].sum())):
            raise JaxkvError(f"no sequence has a target after its first {prompt_tokens:,} tokens")
        return count

    def compute_losses(self, lm: LM, prompt_tokens: int, progress: bool) -> Float[np.ndarray, " sequences"]:
        """Each sequence's loss through the cache, scaled so that their mean is the loss per target."""
        sequences = TokenSequences.from_array(self.tokens, self._is_target)
        sums = compute_sequence_losses(lm, sequences, self.lengths, progress, prompt_tokens)
        return sums * len(self) / self.count_targets(prompt_tokens)

    @property
    def _is_token(self) -> Bool[np.ndarray, "sequences n-1"]:
        return np.arange(self.tokens.shape[1] - 1) < self.lengths[:, None] - 1

    @property
    def _is_target(self) -> Bool[np.ndarray, "sequences n-1"]:
        return self._is_token & (True if self.target_mask is None else self.target_mask)
