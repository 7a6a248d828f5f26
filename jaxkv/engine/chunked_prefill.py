"""Feeds long sequences to a compiled function in chunks of one static size."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxkv.cache import KVCache, allocate
from jaxkv.config.cache_layout import CacheLayout
from jaxkv.decode import step
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend


class Chunk(NamedTuple):
    """A prefill or scoring step. See `run_chunk` for `starts` and `ends`."""

    batch_indices: np.ndarray  # padding refers to batch index 0, and commits no tokens
    starts: np.ndarray
    ends: np.ndarray
    size: int


def count_step_sequences(backend: Backend, chunk_size: int, batch_size: int, sequence_count: int) -> int:
    """A step's sequences, with padding. A `sequence_count` of at most half a step runs one at a time."""
    step_size = backend.get_prefill_batch_size(chunk_size, batch_size)
    return 1 if 2 * sequence_count <= step_size and chunk_size >= MIN_PREFILL_QUERIES else step_size


def plan_chunk(
    backend: Backend,
    spans: Mapping[int, range],
    chunk_size: int,
    batch_size: int,
    max_step_size: int | None = None,
) -> Chunk:
    """The next step, given each sequence's positions to add. A long span runs alone, in the largest chunks.

    The step has at most `max_step_size` of the cache's `batch_size` sequences, or all if a mesh shards them.
    """
    indices, max_chunk_size = [index for index, span in spans.items() if span], backend.prefill_shape[0]
    long_indices = [index for index in indices if len(spans[index]) >= 2 * max_chunk_size]
    if backend.shards_batch:
        step_size = batch_size
    elif long_indices and chunk_size < max_chunk_size:
        indices, step_size, chunk_size = long_indices, 1, max_chunk_size
    else:
        max_step_size = min(max_step_size or batch_size, batch_size)
        step_size = count_step_sequences(backend, chunk_size, max_step_size, len(spans))
    batch_indices, starts, ends = np.zeros((3, step_size), np.int32)
    for offset, index in enumerate(indices[:step_size]):
        i = index if step_size == batch_size else offset  # a step of the whole batch has the cache's order
        batch_indices[i], starts[i], ends[i] = index, spans[index].start, spans[index].stop
    return Chunk(batch_indices, starts, ends, chunk_size)


def run_chunk[Result](
    functions: CompiledFunctionCache,
    function: Callable[..., Result],
    cache: KVCache,
    tokens: Int[np.ndarray, "batch length"],
    starts: Int[np.ndarray, " batch"],
    ends: Int[np.ndarray, " batch"],
    chunk_size: int,
    lookahead: int = 0,
) -> tuple[Result, Int[np.ndarray, " batch"]]:
    """Call `function`, which has the signature of `jaxkv.decode.prefill`, on each sequence's next chunk.

    Returns its result, and the number of tokens in each sequence's chunk.

    Args:
        starts: Each sequence's cached length.
        ends: The position at which each sequence stops. Later positions are padding.
        lookahead: Tokens to pass after the chunk, as the targets of a loss.
    """
    positions = starts[:, None] + np.arange(chunk_size + lookahead)
    chunk = np.take_along_axis(tokens, np.minimum(positions, tokens.shape[1] - 1), 1)
    chunk = np.where(positions < ends[:, None] + lookahead, chunk, 0).astype(np.int32)
    counts = np.clip(ends - starts, 0, chunk_size).astype(np.int32)
    max_kv_length = functions.model.backend.bound_kv_length(starts.max(), cache.layout.context)
    cache = cache.replace(lengths=starts.astype(np.int32), max_kv_length=max_kv_length)
    return functions(function, cache, chunk, counts), counts


def compute_cached_logits(
    functions: CompiledFunctionCache, layout: CacheLayout, tokens: Int[np.ndarray, " length"]
) -> Float[np.ndarray, "length vocabulary"]:
    """The logits after each of `tokens`, computed through a new cache of this `layout`."""
    backend, chunks = functions.model.backend, []
    cache, chunk_size = allocate(layout, backend), backend.limit_chunk_size(layout.context, layout.batch)
    batch, ends = np.tile(tokens, (layout.batch, 1)), np.full(layout.batch, len(tokens))
    for start in range(0, len(tokens), chunk_size):
        (logits, cache), _ = run_chunk(
            functions, step, cache, batch, np.minimum(start, ends), ends, chunk_size
        )
        chunks.append(np.asarray(logits)[0])
    return np.concatenate(chunks)[: len(tokens)]
