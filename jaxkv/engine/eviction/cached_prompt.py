"""One prompt in a full cache, which a scorer can query before it is compressed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxkv.cache import KVCache, Observation, allocate
from jaxkv.config.cache_layout import MAX_SCORER_QUERIES, CacheLayout, get_layer_shapes
from jaxkv.config.model import ModelConfig
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.decode import prefill
from jaxkv.engine.chunked_prefill import run_chunk
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.prompts import validate_ids
from jaxkv.errors import JaxkvError
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES
from jaxkv.runtime.buckets import get_bucket


class AttentionWeights(NamedTuple):
    """The attention that cached tokens receive, over the queries of each head."""

    max: Float[np.ndarray, "heads tokens"]
    mean: Float[np.ndarray, "heads tokens"]


class CachedPrompt:
    """What a `Scorer` is given. Its heads are the KV heads of all layers, in order: see `get_head_counts`."""

    def __init__(
        self,
        functions: CompiledFunctionCache,
        tokenizer: Tokenizer | None,
        layout: CacheLayout,
        tokens: Int[np.ndarray, " length"],
    ) -> None:
        self.tokens, self.tokenizer, self.config = tokens, tokenizer, functions.model.config
        self._functions, backend = functions, functions.model.backend
        self.cache, ends = allocate(layout, backend), np.array([len(tokens)])
        chunk_size = backend.limit_chunk_size(get_bucket(len(tokens), MIN_PREFILL_QUERIES), 1)
        for start in range(0, len(tokens), chunk_size):
            self.cache, _ = run_chunk(
                functions, prefill, self.cache, tokens[None], np.array([start]), ends, chunk_size
            )

    def measure_attention(
        self,
        query_tokens: Sequence[int] | np.ndarray,
        start: int | None = None,
        observed: range | None = None,
    ) -> AttentionWeights:
        """Run `query_tokens` through the model, and return their attention weights on cached tokens.

        The cache is not changed.

        Args:
            query_tokens: At most 256 token ids.
            start: The position of the first query: the prompt's length, by default, or up to 256 less.
                Cached tokens from there on are hidden, and have a weight of 0.
            observed: The consecutive positions whose weights are returned. By default the whole prompt.
        """
        length, query_count, capacity = len(self.tokens), len(query_tokens), self.cache.layout.context
        start = length if start is None else start
        if not 0 < query_count <= MAX_SCORER_QUERIES:
            raise JaxkvError(f"measure_attention takes 1 to {MAX_SCORER_QUERIES} tokens, not {query_count}")
        first, last = max(0, length - MAX_SCORER_QUERIES), min(length, self.config.max_context - query_count)
        if not first <= start <= last:
            raise JaxkvError(f"start must be between {first} and {last} for these query_tokens, not {start}")
        observed = range(length) if observed is None else observed
        if observed.step != 1 or not 0 <= observed.start < observed.stop <= length:
            raise JaxkvError(f"observed must be a consecutive part of range({length}), not {observed}")
        tokens = np.zeros((1, get_bucket(query_count, 32)), np.int32)
        tokens[0, :query_count] = validate_ids(query_tokens, self.config.vocab_size)
        positions = np.arange(min(get_bucket(len(observed), MAX_SCORER_QUERIES), capacity), dtype=np.int32)
        observation: Any = observed.start + positions, np.arange(tokens.shape[1]) < query_count
        view = self.cache.replace(
            lengths=np.array([start], np.int32),
            max_kv_length=self._functions.model.backend.bound_kv_length(length, capacity),
            observation=Observation(*observation),
        )
        weights = self._functions(_measure_attention, view, tokens, donate=False)
        return AttentionWeights(*np.asarray(weights)[:, :, : len(observed)])


def get_head_counts(config: ModelConfig) -> list[int]:
    """For each layer with a cache, the heads that evict separately: one, unless it is MHA or GQA."""
    return [layer.kv_heads if config.has_grouped_attention else 1 for layer in get_layer_shapes(config)]


def _measure_attention(
    model: Decoder, variables: Variables, cache: KVCache, tokens: Array
) -> Float[Array, "2 heads tokens"]:
    _, cache = model.apply(variables, tokens, cache, method="compute_hidden")
    assert cache.pending is not None
    # A head's weights have several rows if a mesh repeats it, or if the cache is expanded to more heads.
    weights = (
        layer["weights"].reshape(2, head_count, -1, layer["weights"].shape[-1]).max(2)
        for layer, head_count in zip(cache.pending, get_head_counts(model.config), strict=True)
    )
    return jnp.concatenate(list(weights), 1)
