"""The host's `DecodeState`, whose mutable NumPy arrays hold each request's tokens and sampling settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkv.config.cache_layout import CacheLayout
from jaxkv.config.generation import Settings
from jaxkv.decode import STOPPED, DecodeState
from jaxkv.engine.requests import Request
from jaxkv.ops.logprobs import Logprobs
from jaxkv.ops.sampling import Sampler
from jaxkv.runtime.buckets import get_bucket

type HostState = Any  # the annotations of `DecodeState` describe immutable arrays

# The entries of `DecodeState.logprobs`, which bound the steps in one call of the decode loop.
LOGPROB_ENTRIES = 64
_MIN_ID_SLOTS = 8
_SAMPLER_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def create_idle_state(layout: CacheLayout) -> HostState:
    def create_array(value: float, *shape: int) -> Any:
        return np.full((layout.batch, *shape), value, np.float32 if isinstance(value, float) else np.int32)

    sampler = Sampler(
        stream=create_array(0, 3).astype(np.uint32),
        **{name: create_array(getattr(Settings, name)) for name in _SAMPLER_SETTINGS},
    )
    return DecodeState(
        tokens=create_array(0, layout.context),
        lengths=create_array(1),
        max_lengths=create_array(1),
        status=create_array(STOPPED),
        eos_ids=create_array(-1, _MIN_ID_SLOTS),
        sampler=sampler.replace(uses_penalty=False, uses_sampling=False, uses_truncation=False),
    )


def load_sequence(state: HostState, batch_index: int, tokens: np.ndarray, request: Request) -> HostState:
    """`state` with an idle sequence of `tokens` and the settings of `request`. Its arrays are modified."""
    length, sampler = len(tokens), state.sampler
    state.tokens[batch_index, :length], state.tokens[batch_index, length:] = tokens, 0
    state.lengths[batch_index], state.max_lengths[batch_index] = length, request.max_length
    state.status[batch_index] = STOPPED
    sampler.stream[batch_index] = request.random_stream
    for name in _SAMPLER_SETTINGS:
        getattr(sampler, name)[batch_index] = getattr(request.settings, name)
    suppressed = dict.fromkeys(request.eos_ids if request.settings.min_new_tokens else (), request.min_length)
    suppressed |= dict.fromkeys(request.settings.suppress_tokens or (), request.max_length)
    if suppressed and sampler.suppressed_ids is None:  # until then, the decode loop omits the feature
        empty = np.zeros((len(state.lengths), 0), np.int32)
        sampler = sampler.replace(suppressed_ids=empty, suppression_lengths=empty)
    if sampler.suppressed_ids is not None:
        sampler = sampler.replace(
            suppressed_ids=_set_padded(sampler.suppressed_ids, batch_index, [*suppressed]),
            suppression_lengths=_set_padded(sampler.suppression_lengths, batch_index, [*suppressed.values()]),
        )
    return state.replace(eos_ids=_set_padded(state.eos_ids, batch_index, request.eos_ids), sampler=sampler)


def enable_features(state: HostState, requests: Sequence[Request], reset: bool) -> HostState:
    """Include the features that `requests` use in the decode loop. With `reset`, exclude all others."""
    settings = [request.settings for request in requests]
    sampled = [x for x in settings if x.temperature and x.top_k != 1]
    features = {
        "uses_penalty": any(x.repetition_penalty != 1 for x in settings),
        "uses_sampling": bool(sampled),
        "uses_truncation": any(x.top_k or x.top_p < 1 for x in sampled),
    }
    changes = {name: is_used for name, is_used in features.items() if is_used or reset}
    top_counts = [request.logprobs for request in requests if request.logprobs is not None]
    if state.logprobs and not reset:
        top_counts.append(state.logprobs.top.shape[-1])
    logprobs = _create_logprobs(len(state.lengths), max(top_counts)) if top_counts else None
    return state.replace(sampler=state.sampler.replace(**changes), logprobs=logprobs)


def _create_logprobs(batch_size: int, top_count: int) -> Logprobs:
    top: Any = np.zeros((batch_size, LOGPROB_ENTRIES, top_count), np.float32)
    selected: Any = np.zeros(top.shape[:2], np.float32)
    return Logprobs(selected, top, top.astype(np.int32))


def _set_padded(array: np.ndarray, batch_index: int, values: Sequence[int]) -> np.ndarray:
    """`array` with `values` at `batch_index`, padded with -1. It is widened if they do not fit."""
    if (missing_count := get_bucket(len(values), _MIN_ID_SLOTS) - array.shape[1]) > 0:
        array = np.pad(array, [(0, 0), (0, missing_count)], constant_values=-1)
    array[batch_index, : len(values)], array[batch_index, len(values) :] = values, -1
    return array
