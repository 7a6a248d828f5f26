"""The gated delta rule, in chunks of tokens, and the state that any prefix of those tokens leaves.

Each head has a state S of [key_dim, value_dim]. A token decays it, corrects it, and reads it:

    S = exp(log_decay) S;  delta = beta (value - key S);  S = S + outer(key, delta);  output = query S

A token's delta depends on no later token, so the deltas of a step give the state after any number of them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxkv.ops.matmul import einsum

type State = Float[Array, "batch heads key_dim value_dim"]
type Keys = Float[Array, "batch heads n key_dim"]
type Values = Float[Array, "batch heads n value_dim"]
type Gates = Float[Array, "batch heads n"]

CHUNK_SIZE = 64
# Its exponential is 0, which discards the state, even NaN. Zeroing the state instead would copy it.
RESET_LOG_DECAY = -1e4


def apply_delta_rule(
    state: State, queries: Keys, keys: Keys, values: Values, log_decays: Gates, betas: Gates
) -> tuple[Values, Values]:
    """Each token's output and delta. The tokens of a chunk are solved together, by matmuls."""
    n = keys.shape[2]
    size = min(n, CHUNK_SIZE)

    def split_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -n % size), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, x.shape[3]), 2, 0)

    q, k, v, log_decays, betas = map(
        split_chunks, (queries, keys, values, log_decays[..., None], betas[..., None])
    )
    # The decay from the chunk's start to token i, and from token j to token i. A difference of cumulative
    # sums would lose precision.
    lower, strictly_lower = (jnp.tri(size, k=offset) for offset in (0, -1))
    start_decays = jnp.exp((lower * log_decays.mT).sum(-1, keepdims=True))
    pair_decays = jnp.exp(einsum("...it,tj->...ij", lower * log_decays.mT, strictly_lower)) * lower
    scores, key_similarities = (einsum("...ik,...jk->...ij", x, k) * pair_decays for x in (q, k))
    corrections = _invert_unit_lower_triangular(betas * key_similarities) * betas.mT
    queries_and_keys = jnp.concatenate([q, k], -2)
    decayed_keys = k * pair_decays[..., -1, :, None]

    def run_chunk(state: State, chunk: tuple[Array, ...]) -> tuple[State, tuple[Array, Array]]:
        queries_and_keys, decayed_keys, v, corrections, scores, decays = chunk
        reads = jnp.split(einsum("bhik,bhkv->bhiv", queries_and_keys, state), 2, 2)
        outputs, predictions = (_apply_decay(x, decays) for x in reads)
        deltas = einsum("bhij,bhjv->bhiv", corrections, v - predictions)
        outputs += einsum("bhij,bhjv->bhiv", scores, deltas)
        state = _apply_decay(state, decays[:, :, -1:]) + einsum("bhik,bhiv->bhkv", decayed_keys, deltas)
        return state, (outputs, deltas)

    _, results = lax.scan(
        run_chunk, state, (queries_and_keys, decayed_keys, v, corrections, scores, start_decays)
    )
    return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4)[:, :, :n], results)


def apply_deltas(
    state: State, keys: Keys, deltas: Values, log_decays: Gates, counts: Int[Array, " batch"]
) -> State:
    """The state after each sequence's first `counts` tokens."""
    is_kept = jnp.arange(keys.shape[2])[:, None] < counts[:, None, None, None]
    keys, deltas, log_decays = (jnp.where(is_kept, x, 0) for x in (keys, deltas, log_decays[..., None]))
    remaining = lax.cumsum(jnp.pad(log_decays, [(0, 0), (0, 0), (0, 1), (0, 0)]), 2, reverse=True)
    decays = jnp.exp(remaining)
    return _apply_decay(state, decays[:, :, :1]) + einsum("bhik,bhiv->bhkv", keys * decays[:, :, 1:], deltas)


def _apply_decay(x: Array, decays: Array) -> Array:
    # XLA:CPU would not fuse a `jnp.where` that equal layers share, and so would copy the state.
    return lax.select(jnp.broadcast_to(decays == 0, x.shape), jnp.zeros_like(x), decays * x)


def _invert_unit_lower_triangular(matrix: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """The inverse of the identity plus the part of `matrix` below the diagonal.

    Each iteration doubles the size of the inverted diagonal blocks. Unlike a triangular solve, these matmuls
    are parallel on every device, and shard like any other.
    """
    size = matrix.shape[-1]
    inverse = jnp.broadcast_to(jnp.eye(size), matrix.shape)
    for level in range((size - 1).bit_length()):
        blocks = np.arange(size) >> level
        coupling = jnp.where((blocks[:, None] == blocks + 1) & (blocks % 2 == 0), matrix, 0)
        if level:
            coupling = einsum("...ij,...jk->...ik", einsum("...ij,...jk->...ik", inverse, coupling), inverse)
        inverse -= coupling
    return inverse
