"""The chunked gated delta rule, against its definition, one token at a time in float64."""

import jax
import numpy as np
import pytest

from jaxkv.ops.delta_rule import CHUNK_SIZE, apply_delta_rule, apply_deltas


def run_recurrence(state, queries, keys, values, log_decays, betas):
    """One head's outputs, and its state after each number of tokens."""
    outputs, states = [], [state]
    for query, key, value, log_decay, beta in zip(queries, keys, values, log_decays, betas, strict=True):
        state = np.exp(log_decay) * state
        state = state + np.outer(key, beta * (value - key @ state))
        outputs.append(query @ state)
        states.append(state)
    return outputs, states


@pytest.mark.parametrize("n", [1, 5, 2 * CHUNK_SIZE + 3])
def test_outputs_and_partial_states_equal_the_recurrence(n):
    generator, counts = np.random.default_rng(0), np.array([n, n // 2, 0])
    state, queries, keys, values = (
        generator.normal(size=(3, 3, *shape)) for shape in ((6, 4), (n, 6), (n, 6), (n, 4))
    )
    log_decays, betas = generator.uniform(size=(2, 3, 3, n))
    log_decays *= np.array([0, -0.05, -200])[:, None] * (generator.uniform(size=n) < 0.3)
    # Nearly equal keys with no decay are the worst case for inverting a chunk's matrix.
    keys[:, 0], betas[:, 0] = 1 + 0.01 * keys[:, 0], 1
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    inputs = state, queries, keys, values, log_decays, betas

    outputs, deltas = jax.jit(apply_delta_rule)(*inputs)
    deltas = np.where(np.arange(n)[:, None] < counts[:, None, None, None], deltas, np.nan)
    states = jax.jit(apply_deltas)(state, keys, deltas, log_decays, counts)
    for index in np.ndindex(3, 3):
        expected_outputs, expected_states = run_recurrence(*(x[index] for x in inputs))
        np.testing.assert_allclose(np.asarray(outputs)[index], expected_outputs, atol=2e-5)
        np.testing.assert_allclose(np.asarray(states)[index], expected_states[counts[index[0]]], atol=2e-5)
