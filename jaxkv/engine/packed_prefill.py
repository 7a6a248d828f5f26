"""Prefills prompts of any lengths in one step, with little padding.

Each prompt is cut into rows of `ROW_SIZE` tokens, and a step takes rows of any sequences. Every layer writes
the step's tokens before it attends, so a row reads the earlier rows of its sequence from the cache.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array
from jaxtyping import Int

from jaxkv.cache import KVCache
from jaxkv.config.cache_layout import CacheLayout
from jaxkv.engine.chunked_prefill import Chunk, count_step_sequences
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend
from jaxkv.runtime.buckets import round_up

ROW_SIZE = MIN_PREFILL_QUERIES
_MAX_ROWS = 48  # 768 tokens, where a chunked step has 512, since rows are divided evenly among the steps
_MAX_EXACT_ROWS = 8  # larger row counts are even, so that fewer programs are compiled
_MIN_SAVING = 1.15  # rows read the cache separately, so they must save at least this ratio of tokens


def prefill_rows(
    model: Decoder,
    variables: Variables,
    cache: KVCache,
    tokens: Int[Array, "rows n"],
    counts: Int[Array, " rows"],
) -> KVCache:
    """As `jaxkv.decode.prefill`, but `cache.batch_indices` may repeat a sequence, in consecutive parts."""
    _, cache = model.apply(variables, tokens, cache, counts, method="compute_hidden")
    return cache.commit(counts, model.backend)


def can_pack(model: object, layout: CacheLayout) -> bool:
    """Rows need a cache in which no write replaces a token, and which is not expanded at every read."""
    return (
        isinstance(model, Decoder)
        and model.backend.packs_prefill
        and model.config.has_grouped_attention
        and not (layout.is_budgeted or layout.has_recurrent_state or any(map(layout.is_ring, layout.layers)))
    )


def plan_row_count(backend: Backend, lengths: Sequence[int], chunk_size: int, batch_size: int) -> int:
    """The rows in each step for prompts of these `lengths`, or 0 if chunks of `chunk_size` pad as little."""
    max_chunk_size = backend.prefill_shape[0]
    if len(lengths) > batch_size:  # one batch of typical prompts stands for all
        ascending = sorted(lengths)
        lengths = [ascending[(2 * i + 1) * len(ascending) // (2 * batch_size)] for i in range(batch_size)]
    whole_chunks, remainders = np.divmod(lengths, max_chunk_size)  # whole chunks need no packing
    if not (total_rows := int((-(-remainders // ROW_SIZE)).sum())):
        return 0
    step_count = -(-total_rows // _MAX_ROWS)
    row_count = round_up(-(-total_rows // step_count), 1 if total_rows <= _MAX_EXACT_ROWS else 2)
    packed_tokens = whole_chunks.sum() * max_chunk_size + step_count * row_count * ROW_SIZE
    step_tokens = chunk_size * count_step_sequences(backend, chunk_size, batch_size, len(lengths))
    chunk_counts = -(-np.asarray(lengths) // chunk_size)
    chunked_tokens = max(
        round_up(chunk_counts.sum() * chunk_size, step_tokens), chunk_counts.max() * step_tokens
    )
    return row_count if packed_tokens * _MIN_SAVING < chunked_tokens else 0


def pack_rows(spans: dict[int, range], row_count: int) -> Chunk:
    """The next step of at most `row_count` rows, given each sequence's positions to add."""
    rows = [(index, start, span.stop) for index, span in spans.items() for start in span[::ROW_SIZE]]
    if 2 * len(rows) <= row_count:  # one smaller program serves the requests that join a running batch
        row_count = max(2, row_count // 4)
    batch_indices, starts, ends = np.array((rows + [(0, 0, 0)] * row_count)[:row_count], np.int32).T
    return Chunk(batch_indices, starts, ends, ROW_SIZE)
