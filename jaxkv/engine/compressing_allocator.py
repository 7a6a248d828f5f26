"""Starts each request of a budgeted cache with its compressed prompt."""

from collections.abc import Sequence

import numpy as np

from jaxkv.engine.eviction.compressor import Compressor
from jaxkv.engine.model_runner import ModelRunner
from jaxkv.engine.prefix_cache import Prefix
from jaxkv.engine.sequence_allocator import SequenceAllocator
from jaxkv.reporting.logs import logger


class CompressingAllocator(SequenceAllocator):
    """What is evicted depends on the whole prompt, so a request reuses no other request's partial prefix."""

    def __init__(self, runner: ModelRunner, prefixes: Sequence[Prefix], compressor: Compressor) -> None:
        super().__init__(runner, prefixes)
        self._compressor, self._has_warned = compressor, False
        self._last_prefix: Prefix | None = None  # for consecutive requests with equal prompts

    def count_cached_tokens(self, tokens: np.ndarray) -> int:
        return self._match_prefixes(tokens)[0] or len(tokens)

    def allocate(self, free_indices: Sequence[int], tokens: np.ndarray, max_length: int) -> int:
        runner, batch_index = self._runner, free_indices[0]
        length, prefix = self._match_prefixes(tokens)
        runner.stats.reused_tokens += length
        if not length and len(tokens):
            if self._given_prefixes and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "a prompt does not start with the whole compressed prefix, so it is compressed itself"
                )
            length, prefix = len(tokens), self._compress_prompt(tokens)
        if length and prefix:
            runner.insert_prefix(batch_index, prefix, length, 0)
        else:
            runner.clear_sequence(batch_index)
        runner.cached_lengths[batch_index] = length
        runner.prompt_lengths[batch_index] = len(prefix.tokens) if length and prefix else 0
        return batch_index

    def _compress_prompt(self, tokens: np.ndarray) -> Prefix:
        if self._last_prefix is None or not np.array_equal(self._last_prefix.tokens, tokens):
            with self._runner.record_time("prefill_seconds"):
                self._last_prefix = None  # frees it before the next is computed
                self._last_prefix = self._compressor.compress(tokens, self._runner.layout)
            self._runner.stats.prefill_tokens += len(tokens)
        else:
            self._runner.stats.reused_tokens += len(tokens)
        return self._last_prefix
