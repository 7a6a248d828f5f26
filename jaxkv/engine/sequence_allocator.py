"""Gives a request a batch index and pages, and starts it with the longest cached prefix of its prompt."""

from collections.abc import Sequence

import numpy as np

from jaxkv.engine.model_runner import ModelRunner
from jaxkv.engine.prefix_cache import Prefix, count_common_tokens, count_reusable_tokens, get_min_slot_count

MIN_PREFIX_LENGTH = 16  # a shorter prefix is recomputed as quickly as it is copied


class SequenceAllocator:
    """A prefix comes from any sequence, running or finished, or from a saved `Prefix`."""

    def __init__(self, runner: ModelRunner, prefixes: Sequence[Prefix]) -> None:
        self._runner, self._given_prefixes = runner, list(prefixes)
        self.saved_prefix: Prefix | None = None

    def count_cached_tokens(self, tokens: np.ndarray) -> int:
        """The length of the longest reusable prefix of `tokens`."""
        return max(int(self._match_sequences(tokens).max()), self._match_prefixes(tokens)[0])

    def allocate(self, free_indices: Sequence[int], tokens: np.ndarray, max_length: int) -> int | None:
        """One of `free_indices`, with a prefix of `tokens` cached. None if too few pages are free."""
        runner, pages = self._runner, self._runner.pages
        match_lengths = self._match_sequences(tokens)
        saved_length, saved_prefix = self._match_prefixes(tokens)
        length = max(int(match_lengths.max()), saved_length)
        # Prefer the sequence that has the prefix already, and then the one with the fewest cached tokens.
        candidates = sorted(free_indices, key=lambda i: (-match_lengths[i], runner.cached_lengths[i]))
        batch_index, shared_pages, evictions = candidates[0], np.zeros(0, np.int32), None
        if pages:
            common = np.minimum(
                count_common_tokens(runner.state.tokens, tokens[:length]), runner.cached_lengths
            )
            shared_pages = pages.get_full_pages(int(common.argmax()), common.max())
            # Finished sequences keep their pages, as a prefix cache, until the pages are needed.
            if (evictions := pages.select_evictions(candidates, max_length, shared_pages)) is None:
                return None
        # A sequence's own prefix needs no copy, unless it ends in a page that another sequence may share.
        source = None
        if length and (pages or match_lengths[batch_index] < length):
            source = (
                saved_prefix if saved_length == length else runner.extract_prefix(int(match_lengths.argmax()))
            )
        if pages and evictions:
            for index in evictions:
                pages.release(index)
                runner.cached_lengths[index] = 0
            pages.allocate(batch_index, max_length, shared_pages)
        if source:
            runner.insert_prefix(batch_index, source, length, len(shared_pages))
        runner.cached_lengths[batch_index] = length
        runner.stats.reused_tokens += length
        is_wrapped = length >= get_min_slot_count(runner.layout)
        runner.min_reusable_lengths[batch_index] = length if is_wrapped else 0
        return batch_index

    def _match_sequences(self, tokens: np.ndarray) -> np.ndarray:
        runner = self._runner
        lengths = count_reusable_tokens(runner.state.tokens, runner.cached_lengths, runner.layout, tokens)
        return np.where(lengths >= np.maximum(runner.min_reusable_lengths, MIN_PREFIX_LENGTH), lengths, 0)

    def _match_prefixes(self, tokens: np.ndarray) -> tuple[int, Prefix | None]:
        matches = [
            (int(count_reusable_tokens(prefix.tokens, len(prefix.tokens), prefix.layout, tokens)), prefix)
            for prefix in (*self._given_prefixes, self.saved_prefix)
            if prefix
        ]
        matches = [(length, prefix) for length, prefix in matches if length >= prefix.min_reusable_length]
        return max(matches, key=lambda match: match[0], default=(0, None))
