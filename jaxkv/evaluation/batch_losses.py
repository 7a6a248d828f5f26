"""The loss of each token of a set of sequences, computed through the cache one batch at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxkv.cache import allocate
from jaxkv.decode import score
from jaxkv.engine.cache_planner import check_cache_fits
from jaxkv.engine.chunked_prefill import run_chunk
from jaxkv.errors import create_not_finite_error
from jaxkv.evaluation.sequences import TokenSequences
from jaxkv.lm import LM
from jaxkv.reporting.progress import ProgressBar
from jaxkv.runtime.buckets import get_bucket

_MAX_CACHED_TOKENS = 2**14  # over a batch of sequences


class BatchLosses(NamedTuple):
    """Column i is for the token at position i + 1. A loss is arbitrary where `is_target` is false."""

    indices: Int[np.ndarray, " batch"]
    losses: Float[np.ndarray, "batch n"]
    is_target: Bool[np.ndarray, "batch n"]


def compute_batch_losses(
    lm: LM,
    sequences: TokenSequences,
    lengths: Int[np.ndarray, " sequences"],
    chunk: int | None,
    prompt_tokens: int,
    progress: bool,
) -> Iterator[BatchLosses]:
    """The arguments are as for `jaxkv.evaluate`. Batches are not in the order of `sequences`."""
    if prompt_tokens:
        batches = _score_after_prompts(lm, sequences, lengths, prompt_tokens)
    else:
        # Sequences of similar length are batched together. Those within a `kv_budget` get a full cache.
        order = np.argsort(-lengths, kind="stable")
        groups = itertools.groupby(order, lambda index: lm.options.requires_eviction(lengths[index] - 1))
        batches = itertools.chain.from_iterable(
            _compute_group_losses(lm, sequences, lengths, np.array(list(group)), chunk) for _, group in groups
        )
    return _report_progress(batches, int((lengths > prompt_tokens).sum()), progress)


def _report_progress(batches: Iterator[BatchLosses], total: int, visible: bool) -> Iterator[BatchLosses]:
    sequence_count, loss_sum, token_count = 0, 0.0, 0
    with ProgressBar("evaluating", total, visible=visible) as bar:
        for batch in batches:
            sequence_count += len(batch.indices)
            loss_sum += batch.losses.sum(where=batch.is_target)
            token_count += batch.is_target.sum()
            bar.update(sequence_count, f"loss {loss_sum / max(token_count, 1):.4f}")
            yield batch


def _score_after_prompts(
    lm: LM, sequences: TokenSequences, lengths: Int[np.ndarray, " sequences"], prompt_length: int
) -> Iterator[BatchLosses]:
    """The losses of the sequences that are longer than `prompt_length`."""
    scored_indices = np.flatnonzero(lengths > prompt_length)
    batch_size = max(1, _MAX_CACHED_TOKENS // sequences.shape[1])
    for indices in np.split(scored_indices, range(batch_size, len(scored_indices), batch_size)):
        tokens, ends = sequences[indices], lengths[indices]
        continuations = [ids[prompt_length:end].tolist() for ids, end in zip(tokens, ends, strict=True)]
        positions = np.arange(1, ends.max())
        is_scored = (positions >= prompt_length) & (positions < ends[:, None])
        scores = lm.score(tokens[:, :prompt_length].tolist(), continuations)
        losses = np.zeros(is_scored.shape)
        losses[is_scored] = -np.concatenate([x.token_logprobs for x in scores])
        yield BatchLosses(indices, losses, is_scored & sequences.get_target_mask(indices, len(positions)))


def _compute_group_losses(
    lm: LM,
    sequences: TokenSequences,
    lengths: Int[np.ndarray, " sequences"],
    order: Int[np.ndarray, " group"],
    chunk: int | None,
) -> Iterator[BatchLosses]:
    """The losses of the sequences at `order`, through one cache, in chunks that most of them fill."""
    backend, mesh = lm.model.backend, lm.options.mesh_shape
    capacity = lm.options.limit_capacity(sequences.shape[1] - 1, lengths[order].max() - 1)
    chunk = min(chunk or min(backend.prefill_shape[0], get_bucket(lengths.mean() / 2, 16)), capacity)
    batch_size = min(len(order), backend.prefill_shape[1] // chunk, _MAX_CACHED_TOKENS // capacity)
    batch_size = mesh.pad_batch_size(max(1, batch_size))
    layout = lm.get_cache_layout(batch_size, capacity)
    check_cache_fits(layout, mesh, lm.weight_bytes)
    cache = allocate(layout, backend)
    for offset in range(0, len(order), batch_size):
        indices, chunks = order[offset : offset + batch_size], []
        padding = 0, batch_size - len(indices)
        tokens, ends = np.pad(sequences[indices], [padding, (0, 0)]), np.pad(lengths[indices] - 1, padding)
        for start in range(0, ends.max(), chunk):
            starts = np.minimum(start, ends)
            (logprobs, cache), _ = run_chunk(
                lm.functions, score, cache, tokens, starts, ends, chunk, lookahead=1
            )
            chunks.append(logprobs.selected)
        token_losses = -np.hstack([np.zeros((batch_size, 0)), *jax.device_get(chunks)])
        token_losses = token_losses[: len(indices), : ends.max()]
        is_target = np.arange(ends.max()) < ends[: len(indices), None]
        is_target &= sequences.get_target_mask(indices, ends.max())
        if not np.isfinite(token_losses[is_target]).all():
            raise create_not_finite_error(lm.config.dtype)
        yield BatchLosses(indices, token_losses, is_target)
