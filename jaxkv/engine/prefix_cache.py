"""Prefix caching: copies a sequence's keys and values out of a cache, and into the same or another one."""

import dataclasses

import jax
import numpy as np
from jax import Array, lax

from jaxkv.cache import Buffers, KVCache
from jaxkv.config.cache_layout import CacheLayout
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.model import Decoder, Variables


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """The keys and values of some tokens. They are never donated or modified, so they can be reused."""

    tokens: np.ndarray
    updates: tuple[Buffers, ...] = dataclasses.field(repr=False)
    layout: CacheLayout = dataclasses.field(repr=False)  # of the source cache
    functions: CompiledFunctionCache = dataclasses.field(repr=False)  # identifies the model that computed it
    min_reusable_length: int = dataclasses.field(repr=False)  # see `ModelRunner.min_reusable_lengths`


def count_common_tokens(tokens: np.ndarray, prompt: np.ndarray) -> np.ndarray:
    """The length of the common prefix of `prompt` and each sequence along the last axis of `tokens`."""
    length = min(tokens.shape[-1], len(prompt))
    is_different = np.ones((*tokens.shape[:-1], length + 1), bool)
    np.not_equal(tokens[..., :length], prompt[:length], out=is_different[..., :length])
    return is_different.argmax(-1)


def count_reusable_tokens(
    tokens: np.ndarray, cached_lengths: np.ndarray | int, layout: CacheLayout, prompt: np.ndarray
) -> np.ndarray:
    """How many leading tokens of `prompt` each cached sequence of `tokens` can supply.

    A ring buffer that has wrapped has lost its early tokens, and can be truncated by one token at most.
    A recurrent state cannot be truncated at all.
    """
    common = np.minimum(count_common_tokens(tokens, prompt), cached_lengths)
    min_length = cached_lengths if layout.has_recurrent_state else cached_lengths - 1
    return np.where((cached_lengths <= get_min_slot_count(layout)) | (common >= min_length), common, 0)


def get_min_slot_count(layout: CacheLayout) -> int:
    """The longest sequence that wraps no layer's ring buffer. With a recurrent state, 0."""
    return min(layer.count_slots(layout.context) for layer in layout.layers)


def extract_prefix(model: Decoder, variables: Variables, sequence: KVCache) -> tuple[Buffers, ...]:
    """The first `max_kv_length` slots of a one-sequence view of a cache, and any recurrent states."""
    layers = map(sequence.get_layer, range(len(sequence.layers)))
    return tuple(layer.read_slots(0, layer.slot_count, model.backend) for layer in layers)


def insert_prefix(
    model: Decoder, variables: Variables, sequence: KVCache, updates: tuple[Buffers, ...], length: Array
) -> KVCache:
    """Make `updates` the first `length` tokens of an empty sequence. A wrapped ring is copied whole,
    and so is a compressed sequence.
    """
    backend, batch_indices = model.backend, sequence.batch_indices
    if not sequence.layout.is_budgeted:
        return sequence.replace(pending=updates).commit(length, backend)

    def write_buffer(array: Array, update: Array) -> Array:
        assert batch_indices is not None
        return backend.pin_memory_layout(lax.dynamic_update_slice_in_dim(array, update, batch_indices[0], 0))

    return sequence.replace(layers=jax.tree.map(write_buffer, sequence.layers, updates))
