"""The log-probabilities of a sequence's tokens, on the host."""

import dataclasses

import numpy as np

from jaxkv.ops.logprobs import Logprobs


@dataclasses.dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: int
    logprob: float
    """The natural logarithm of the token's probability, before temperature, penalties and truncation."""
    top: dict[int, float]
    """The log-probabilities of the most probable tokens at this position, by id, in descending order."""


def read_logprobs(
    logprobs: Logprobs, batch_index: int, indices: np.ndarray, tokens: np.ndarray, top_count: int
) -> list[TokenLogprob]:
    """The entries at `indices` of one sequence of `logprobs`, which belong to `tokens`."""
    columns = (array[batch_index, indices].tolist() for array in logprobs)
    return [
        TokenLogprob(token, selected, dict(zip(top_ids[:top_count], top, strict=False)))
        for token, selected, top, top_ids in zip(tokens.tolist(), *columns, strict=True)
    ]
