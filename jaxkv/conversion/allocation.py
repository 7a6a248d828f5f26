"""Divides a cache's byte budget among the layers."""

from typing import NamedTuple


class Candidate(NamedTuple):
    """One size that a layer's cache may have."""

    size: int  # KV heads, or cached values per token
    bytes_per_token: int
    loss: float  # the estimated increase, up to a factor common to all layers


def allocate_sizes(candidates: list[list[Candidate]], bytes_per_token: int) -> tuple[int, ...]:
    """A size for each layer, given its candidates in ascending order of bytes.

    Starts from the smallest sizes, and applies the increase that saves the most loss per byte until none
    fits in `bytes_per_token`.
    """
    chosen = [layer[0] for layer in candidates]
    while True:
        available_bytes = bytes_per_token - sum(x.bytes_per_token for x in chosen)
        increases = [
            ((chosen[index].loss - candidate.loss) / added_bytes, index, candidate)
            for index, layer in enumerate(candidates)
            for candidate in layer
            if 0
            < (added_bytes := candidate.bytes_per_token - chosen[index].bytes_per_token)
            <= available_bytes
        ]
        if not increases:
            return tuple(x.size for x in chosen)
        _, index, candidate = max(increases)
        chosen[index] = candidate
