"""Calls the compiled functions on one cache, and keeps the host's copy of the state of its sequences."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkv.cache import KVCache
from jaxkv.config.cache_layout import CacheLayout
from jaxkv.decode import MAX_LENGTH, RUNNING, DecodeState, decode, prefill, score
from jaxkv.engine.cache_pool import CachePool
from jaxkv.engine.chunked_prefill import Chunk, plan_chunk, run_chunk
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.host_state import LOGPROB_ENTRIES, create_idle_state, load_sequence
from jaxkv.engine.logprobs import TokenLogprob, read_logprobs
from jaxkv.engine.packed_prefill import can_pack, pack_rows, plan_row_count, prefill_rows
from jaxkv.engine.page_allocator import PageAllocator
from jaxkv.engine.prefix_cache import Prefix, extract_prefix, insert_prefix
from jaxkv.engine.requests import Request
from jaxkv.engine.speculative import LOOKUP_DRAFT_LENGTH
from jaxkv.engine.stats import Stats
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES
from jaxkv.runtime.buckets import get_bucket

# `jaxkv.decode.decode`, or a speculative loop with its signature.
type DecodeLoop = Callable[..., tuple[KVCache | None, DecodeState]]

_MAX_STEP_LOGITS = 2**28  # 1 GiB in a scoring step


class PrefillPlan(NamedTuple):
    chunk_size: int = 0
    row_count: int = 0  # if not 0, what is left of a prompt after its whole chunks is packed into rows


class ModelRunner:
    def __init__(
        self,
        functions: CompiledFunctionCache,
        decode_loop: DecodeLoop,
        layout: CacheLayout,
        cache_pool: CachePool | None,
        stats: Stats,
    ) -> None:
        """Without a `cache_pool`, there is no cache, and every step recomputes the whole sequence."""
        self.functions, self.decode_loop, self.layout, self.stats = functions, decode_loop, layout, stats
        self.backend = functions.model.backend
        with self.record_time("prefill_seconds"):
            self.cache: KVCache | None = jax.block_until_ready(cache_pool and cache_pool.acquire(layout))
        self.pages = None
        if cache_pool and layout.page_size and layout.page_table:
            self.pages = PageAllocator(layout.pages, layout.page_size, layout.page_table.shape)
        self.cached_lengths = np.zeros(layout.batch, np.int32)
        # A wrapped ring buffer can be truncated only once: it then supplies no less than it was started with.
        self.min_reusable_lengths = np.zeros(layout.batch, np.int32)
        self.prompt_lengths = np.zeros(layout.batch, np.int32)  # see `KVCache.prompt_lengths`
        self.state = create_idle_state(layout)
        # Each scored sequence's last token. `state.tokens` lacks it if the other tokens fill the cache.
        self._final_tokens = np.zeros((layout.batch, 1), np.int32)
        self._sampled_logprobs: Any = None  # the `DecodeState.logprobs` that the last decode loop returned
        if decode_loop is not decode:
            self.state = self.state.replace(draft_counts=np.zeros(2, np.int32))

    def load_request(self, batch_index: int, request: Request) -> None:
        """Store a request's prompt and settings in a sequence, which stays idle until `start_decoding`."""
        tokens = request.prompt
        if request.continuation is not None:  # the sequence is complete, so it is never decoded
            tokens = np.concatenate([tokens, request.continuation])[: self.layout.context]
            self._final_tokens[batch_index] = request.continuation[-1]
        self.state = load_sequence(self.state, batch_index, tokens, request)

    def start_decoding(self, batch_index: int) -> None:
        is_unfinished = self.state.lengths[batch_index] < self.state.max_lengths[batch_index]
        self.state.status[batch_index] = RUNNING if is_unfinished else MAX_LENGTH

    def get_chunk_size(self, token_count: int, minimum: int = MIN_PREFILL_QUERIES) -> int:
        """The tokens that a step takes from each sequence, for sequences with about `token_count` to add."""
        size = self.backend.limit_chunk_size(get_bucket(token_count), self.layout.batch)
        return max(minimum, min(size, self.layout.context))

    def get_unprefilled(self, ends: Mapping[int, int]) -> list[int]:
        """The batch indices in `ends` whose cached length has not reached their end."""
        return [index for index, end in ends.items() if self.cached_lengths[index] < end]

    def plan_prefill(self, lengths: Sequence[int]) -> PrefillPlan:
        """The shape of the steps for prompts with these numbers of new tokens."""
        chunk_size = self.get_chunk_size(int(np.median(lengths)) if len(lengths) else 0)
        if not len(lengths) or not can_pack(self.functions.model, self.layout):
            return PrefillPlan(chunk_size)
        return PrefillPlan(chunk_size, plan_row_count(self.backend, lengths, chunk_size, self.layout.batch))

    def prefill_chunk(self, ends: Mapping[int, int], plan: PrefillPlan) -> int:
        """Run one prefill step towards `ends`, and return its number of tokens, with padding."""
        function, backend, spans = prefill, self.backend, self._get_spans(ends)
        max_chunk_size = backend.prefill_shape[0]
        if not plan.row_count:
            chunk = plan_chunk(backend, spans, plan.chunk_size, self.layout.batch)
        elif long_spans := {index: span for index, span in spans.items() if len(span) >= max_chunk_size}:
            chunk = plan_chunk(backend, long_spans, max_chunk_size, self.layout.batch, max_step_size=1)
        else:
            function, chunk = prefill_rows, pack_rows(spans, plan.row_count)
        self.cache = self._run_chunk(function, chunk, self.state.tokens)
        return len(chunk.batch_indices) * chunk.size

    def score_chunk(self, ends: Mapping[int, int], chunk_size: int) -> dict[int, list[TokenLogprob]]:
        """As `prefill_chunk`. Returns the log-probability of each new token's successor, by batch index."""
        max_step_size = max(1, _MAX_STEP_LOGITS // (chunk_size * self.functions.model.config.vocab_size))
        chunk = plan_chunk(self.backend, self._get_spans(ends), chunk_size, self.layout.batch, max_step_size)
        tokens = np.hstack([self.state.tokens, self._final_tokens])
        logprobs, self.cache = self._run_chunk(score, chunk, tokens, lookahead=1)
        logprobs, entries = jax.device_get(logprobs), {}
        for i in np.flatnonzero(chunk.starts < chunk.ends).tolist():
            batch_index = int(chunk.batch_indices[i])
            targets = tokens[batch_index, chunk.starts[i] + 1 : self.cached_lengths[batch_index] + 1]
            entries[batch_index] = read_logprobs(logprobs, i, np.arange(len(targets)), targets, top_count=1)
        return entries

    def precompile_decode(self, batch_indices: Sequence[int], max_steps: int) -> None:
        """Compile the decode loop for these sequences in the background, during their prefill."""
        is_active = np.isin(np.arange(self.layout.batch), batch_indices)
        if (is_active := is_active & (self.state.lengths < self.state.max_lengths)).any():
            with self.record_time("prefill_seconds"):
                arguments = self._get_loop_arguments(is_active, max_steps, 1)
                self.functions.start_compiling(self.decode_loop, *arguments)

    def decode(self, max_steps: int, min_running: int = 1) -> None:
        """Run the decode loop on the running sequences."""
        was_running = self.state.is_running
        if self.state.logprobs:  # the last step may add a whole draft
            max_steps = min(max_steps, LOGPROB_ENTRIES - LOOKUP_DRAFT_LENGTH - 1)
        with self.record_time("decode_seconds"):
            arguments = self._get_loop_arguments(was_running, max_steps, min_running)
            self.cache, result = self.functions(self.decode_loop, *arguments)
            tokens, lengths, status, draft_counts, logprobs = jax.device_get(
                (result.tokens, result.lengths, result.status, result.draft_counts, result.logprobs)
            )
        self.stats.new_tokens += int((lengths - self.state.lengths).sum())
        if draft_counts is not None:
            self.stats.proposed_draft_tokens += int(draft_counts[0])
            self.stats.accepted_draft_tokens += int(draft_counts[1])
        self.state.tokens[:, : tokens.shape[1]] = tokens
        self.state.lengths[:], self.state.status[:] = lengths, status
        self._sampled_logprobs = logprobs
        if self.cache is not None:
            self.cached_lengths[was_running] = lengths[was_running] - 1

    def get_sampled_logprobs(self, batch_index: int, start: int, top_count: int) -> list[TokenLogprob]:
        """The entries of a sequence's tokens from position `start` on, which the last `decode` sampled."""
        if not len(positions := np.arange(start, self.state.lengths[batch_index])):
            return []
        tokens = self.state.tokens[batch_index, positions]
        indices = positions % LOGPROB_ENTRIES
        return read_logprobs(self._sampled_logprobs, batch_index, indices, tokens, top_count)

    @property
    def can_extract_prefix(self) -> bool:
        return self.cache is not None and not self.layout.is_budgeted

    def extract_prefix(self, batch_index: int) -> Prefix:
        """A copy of a sequence's cached tokens."""
        length = int(self.cached_lengths[batch_index])
        view = self._create_view([batch_index], min(get_bucket(length, 256), self.layout.context))
        with self.record_time("prefill_seconds"):
            updates = self.functions(extract_prefix, view, donate=False)
        tokens = self.state.tokens[batch_index, :length].copy()
        min_reusable_length = int(self.min_reusable_lengths[batch_index])
        return Prefix(tokens, updates, self.layout, self.functions, min_reusable_length)

    def insert_prefix(self, batch_index: int, prefix: Prefix, length: int, shared_page_count: int) -> None:
        """Start a sequence with the first `length` tokens of `prefix`. Its shared pages are not written."""
        view: Any = self._create_view([batch_index])
        if self.pages:
            view.page_table[batch_index, :shared_page_count] = -1
        with self.record_time("prefill_seconds"):
            self.cache = jax.block_until_ready(
                self.functions(insert_prefix, view, prefix.updates, np.array([length], np.int32))
            )

    def clear_sequence(self, batch_index: int) -> None:
        """Zero a sequence's slots. Masking alone would not hide a NaN in them, since 0 x NaN is NaN."""
        is_selected = {"batch": np.arange(self.layout.batch) == batch_index}
        if self.pages:
            is_selected["page"] = np.isin(np.arange(self.layout.pages), self.pages.get_pages(batch_index))
        if self.cache is not None:
            self.cache = self.functions(_clear_segments, self._create_view(None), is_selected)

    def _get_spans(self, ends: Mapping[int, int]) -> dict[int, range]:
        return {index: range(self.cached_lengths[index], end) for index, end in ends.items()}

    def _run_chunk[Result](
        self, function: Callable[..., Result], chunk: Chunk, tokens: np.ndarray, lookahead: int = 0
    ) -> Result:
        """Call `function` on a chunk of `tokens`, which has one sequence for each of the cache's."""
        batch_indices, starts, ends, size = chunk
        is_whole_batch = len(batch_indices) == self.layout.batch and function is not prefill_rows
        view = self._create_view(None if is_whole_batch else batch_indices)
        if size < MIN_PREFILL_QUERIES:
            is_active = np.isin(np.arange(self.layout.batch), batch_indices[starts < ends])
            view = view.replace(max_shared_length=self._bound_shared_length(is_active))
        with self.record_time("prefill_seconds"):
            result, counts = jax.block_until_ready(
                run_chunk(
                    self.functions, function, view, tokens[batch_indices], starts, ends, size, lookahead
                )
            )
        np.add.at(self.cached_lengths, batch_indices, counts)
        self.stats.prefill_tokens += int(counts.sum())
        return result

    def _get_loop_arguments(
        self, is_active: np.ndarray, max_steps: int, min_running: int
    ) -> tuple[KVCache | None, DecodeState, np.int32, np.int32]:
        # Idle sequences count as empty, so that attention stops at the longest active one.
        lengths, state = np.where(is_active, self.state.lengths - 1, 0).astype(np.int32), self.state
        max_length = lengths.max() + max_steps + LOOKUP_DRAFT_LENGTH
        if self.cache is None:
            view, state = None, state.replace(tokens=state.tokens[:, : get_bucket(max_length, 32)])
        else:
            max_kv_length = self.backend.bound_kv_length(max_length, self.layout.context)
            view = self._create_view(None, max_kv_length)
            view = view.replace(lengths=lengths, max_shared_length=self._bound_shared_length(is_active))
        return view, state, np.int32(max_steps), np.int32(min_running)

    def _bound_shared_length(self, is_active: np.ndarray) -> int:
        """The `KVCache.max_shared_length` of a step with fewer than `MIN_PREFILL_QUERIES` per sequence."""
        if not (self.pages and self.backend.has_static_kv_length):
            return 0
        shared_length = self.pages.count_shared_tokens(is_active)
        return shared_length and get_bucket(shared_length, 128)

    def _create_view(
        self, batch_indices: Sequence[int] | np.ndarray | None, max_kv_length: int | None = None
    ) -> KVCache:
        """The cache's buffers, addressed as `batch_indices` or else the whole batch, with lengths of 0."""
        assert self.cache is not None
        selected = np.arange(self.layout.batch) if batch_indices is None else batch_indices
        return self.cache.replace(
            prompt_lengths=self.prompt_lengths[selected] if self.layout.is_budgeted else None,
            batch_indices=None if batch_indices is None else np.array(batch_indices, np.int32),
            lengths=np.zeros(self.layout.batch if batch_indices is None else len(batch_indices), np.int32),
            page_table=self.pages and self.pages.page_table.copy(),
            max_kv_length=max_kv_length,
            max_shared_length=0,
        )

    @contextlib.contextmanager
    def record_time(self, field_name: str) -> Iterator[None]:
        """Add the elapsed time to a field of `stats`, and any compilation within it to `compile_seconds`."""
        start_time, initial_compile_seconds = time.perf_counter(), self.functions.compile_seconds
        yield
        compile_seconds = self.functions.compile_seconds - initial_compile_seconds
        seconds = time.perf_counter() - start_time - compile_seconds
        self.stats.compile_seconds += compile_seconds
        setattr(self.stats, field_name, getattr(self.stats, field_name) + seconds)


def _clear_segments(
    model: Decoder, variables: Variables, cache: KVCache, is_selected: dict[str, Array]
) -> KVCache:
    """Zero every buffer where `is_selected`, which has a mask for the "batch" and the "page" axis."""

    def clear_buffer(array: Array, axis_name: str) -> Array:
        mask = lax.broadcast_in_dim(is_selected[axis_name], array.shape, [0])
        return jnp.where(mask, jnp.zeros_like(array), array)

    layers = (
        {
            name: clear_buffer(buffers[name], spec.axes[0])
            for name, spec in cache.layout.get_buffers(shape).items()
        }
        for shape, buffers in zip(cache.layout.layers, cache.layers, strict=True)
    )
    return cache.replace(layers=tuple(layers))
