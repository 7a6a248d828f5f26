"""Replaces a layer's key and value projections by a Fisher-weighted low-rank factorization.

The latent is `down @ [keys, values]`, with the keys before RoPE, and `up @ latent` approximates both. Each
linear map here is affine: its last column is its bias, which multiplies a constant input of 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Inexact

from jaxkv.attention import Queries, attend_block
from jaxkv.cache import KVBlock
from jaxkv.config.model import ModelConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.conversion.layer_checkpoints import Arrays
from jaxkv.conversion.layer_hook import Activations, LayerHook, Weights
from jaxkv.layers.attention_base import split_heads
from jaxkv.ops.kv_quantization import quantize
from jaxkv.ops.matmul import einsum
from jaxkv.ops.rope import apply_rope
from jaxkv.runtime.backend import Backend

# A few thousand tokens estimate the moments poorly, so they are regularized. The values were chosen on
# held-out parts of WikiText-2's validation set.
_INPUT_DAMPING = 0.1  # this fraction of each input channel's variance is added to it
_INPUT_RIDGE = 1e-4  # of the mean squared input, so that a full rank keeps channels that the data lacks
_FISHER_DAMPING = 0.1  # this fraction of a head's mean Fisher eigenvalue is added to each one
_CROSS_HEAD_SHRINKAGE = 0.8  # multiplies the Fisher information between different heads
_ROTATION_QUERY_STRIDE = 8


class _Factors(NamedTuple):
    """Principal components, in descending order of `eigenvalues`: the loss that discarding each adds.

    A component's variance is the square root of its eigenvalue. That scale minimizes the loss from noise of
    equal variance in all components, which is what quantizing a cached vector adds.
    """

    down: Inexact[np.ndarray, "*batch rank channels"]
    up: Inexact[np.ndarray, "*batch channels rank"]
    eigenvalues: Float[np.ndarray, "*batch rank"]


class _RotaryKey(NamedTuple):
    key: Float[np.ndarray, "rope_head_dim inputs"]
    query: Float[np.ndarray, "heads rope_head_dim inputs"]
    variances: Float[np.ndarray, " rope_head_dim"]


def summarize_latent(
    hook: LayerHook, activations: dict[str, Activations], gradients: dict[str, Array]
) -> Arrays:
    """One batch's second moments of the layer's input, and of the gradient at its keys and values.

    Their Kronecker product approximates the Fisher information of the key and value weights. Gradient norms
    vary by orders of magnitude between tokens (most of all at attention sinks), so half of each token's
    squared norm weights its input, and the other half stays with its gradient.
    """
    x = activations["key"].inputs
    gradient = jnp.concatenate([gradients["key"], gradients["value"]], -1)
    scale = (jnp.square(gradient).sum(-1, keepdims=True) + 1e-30) ** 0.25
    vectors = {"inputs": jnp.concatenate([x, jnp.ones_like(scale)], -1) * scale, "fisher": gradient / scale}
    moments = {name: einsum("bti,btj->ij", y, y) for name, y in vectors.items()}
    return moments | ({"rotations": _sum_rotations(hook, activations)} if hook.spec.rope else {})


def factorize_layer(
    config: ModelConfig, converted: ModelConfig, layer_index: int, weights: Weights, moments: Arrays
) -> Weights:
    """The weights of the layer `layer_index` in `converted`, which has a latent cache."""
    rank = converted.get_layer_spec(layer_index).kv_lora_rank
    kv, rotary, factors = _decompose_layer(
        config, layer_index, weights, moments, converted.rope_head_dim, rank
    )
    # A rotation changes no result, and gives all channels about the same variance for a quantized cache.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(rank, rank))).Q
    variances = np.concatenate([np.sqrt(factors.eigenvalues), rotary.variances if rotary else []])
    total_weight = moments["inputs"][-1, -1]  # of all tokens
    scale, mean_input = np.sqrt(variances.mean() / total_weight), moments["inputs"][-1] / total_weight
    latent = rotation @ factors.down @ kv / scale
    latent[:, -1] -= latent @ mean_input
    key_up, value_up = np.split(np.column_stack([factors.up @ rotation.T * scale, kv @ mean_input]), 2)
    query = _get_affine_map(weights, "query")
    if rotary:
        latent = np.concatenate([latent, rotary.key / scale])
        query = np.concatenate(
            [query.reshape(config.num_heads, config.head_dim, -1), rotary.query * scale], 1
        )
    result = {name: x for name, x in weights.items() if name.removesuffix("_bias") not in ("key", "value")}
    for name, affine in {"query": query, "latent": latent, "key_up": key_up, "value_up": value_up}.items():
        rows = affine.reshape(-1, affine.shape[-1]).astype(np.float32)
        result |= {name: rows[:, :-1], f"{name}_bias": rows[:, -1]}
    return result


def estimate_rank_losses(
    config: ModelConfig, layer_index: int, weights: Weights, moments: Arrays, rotary_size: int | None
) -> Float[np.ndarray, " ranks"]:
    """The loss that each rank from 0 adds: the sum of the eigenvalues that it discards."""
    eigenvalues = _decompose_layer(config, layer_index, weights, moments, rotary_size, None)[2].eigenvalues
    return np.append(eigenvalues[::-1].cumsum()[::-1], 0)


def _decompose_layer(
    config: ModelConfig,
    layer_index: int,
    weights: Weights,
    moments: Arrays,
    rotary_size: int | None,
    rank: int | None,
) -> tuple[Float[np.ndarray, "channels inputs"], _RotaryKey | None, _Factors]:
    """The map to the keys and values that the latent must represent, any rotary key, and the factors."""
    inputs, fisher = (moments[name].astype(np.float64) for name in ("inputs", "fisher"))
    covariance = (inputs - np.outer(inputs[-1], inputs[-1]) / inputs[-1, -1])[:-1, :-1]
    covariance += np.diag(
        _INPUT_DAMPING * covariance.diagonal() + _INPUT_RIDGE * inputs.diagonal()[:-1].mean()
    )
    heads = np.arange(len(fisher)) // config.head_dim
    fisher *= np.where(heads[:, None] == heads, 1, _CROSS_HEAD_SHRINKAGE)
    head_means = fisher.diagonal().reshape(-1, config.head_dim).mean(1)
    fisher += np.diag(_FISHER_DAMPING * head_means[heads] + 1e-6 * head_means.mean() + 1e-30)

    key, rotary = _get_affine_map(weights, "key"), None
    if rotary_size:
        key, rotary = _decouple_rotary_key(config, layer_index, weights, moments, fisher, rotary_size)
    kv = np.concatenate([key, _get_affine_map(weights, "value")])
    return kv, rotary, _factorize(kv[:, :-1] @ covariance @ kv[:, :-1].T, fisher, rank)


def _factorize(second_moment: np.ndarray, fisher: np.ndarray, rank: int | None) -> _Factors:
    """The projection of vectors with `second_moment` that minimizes their error in the metric `fisher`."""
    whitening = np.linalg.cholesky(fisher).conj().mT
    eigenvalues, vectors = np.linalg.eigh(whitening @ second_moment @ whitening.conj().mT)
    eigenvalues, vectors = eigenvalues[..., ::-1][..., :rank], vectors[..., ::-1][..., :rank]
    eigenvalues = np.maximum(eigenvalues, 1e-10 * eigenvalues.max() + 1e-60)
    scales = eigenvalues[..., None, :] ** 0.25
    down, up = (vectors / scales).conj().mT @ whitening, np.linalg.solve(whitening, vectors * scales)
    return _Factors(down, up, eigenvalues)


def _decouple_rotary_key(
    config: ModelConfig,
    layer_index: int,
    weights: Weights,
    moments: Arrays,
    fisher: np.ndarray,
    rotary_size: int,
) -> tuple[Float[np.ndarray, "channels inputs"], _RotaryKey]:
    """Split the keys into a part without RoPE, and one rotary key for all heads (as in TransMLA).

    Each RoPE pair is a complex channel. At each of the highest frequencies, the rotary key is the first
    principal component over the heads, since only a complex factor commutes with the rotation. In everything
    else, the rotation is replaced by a constant one: its circular mean under the attention weights.
    """
    spec, kept_count = config.get_layer_spec(layer_index), rotary_size // 2
    assert spec.rope is not None
    pair_count, kv_heads = len(compute_frequencies(spec.rope, config.head_dim)), spec.num_kv_heads

    def pair_channels(array: np.ndarray) -> Inexact[np.ndarray, "pairs heads columns"]:
        heads = array.reshape(-1, config.head_dim, array.shape[-1]).swapaxes(0, 1)
        return heads[:pair_count] + 1j * heads[pair_count : 2 * pair_count]

    def unpair_channels(pairs: np.ndarray) -> Float[np.ndarray, "heads channels columns"]:
        return np.concatenate([pairs.real, pairs.imag]).swapaxes(0, 1)

    key = _get_affine_map(weights, "key")
    pairs, basis = pair_channels(key), pair_channels(np.eye(len(key), len(fisher)))[:kept_count]
    kept = pairs[:kept_count]
    # Halving both gives the eigenvalue of one real channel.
    down, up, eigenvalues = _factorize(
        kept @ moments["inputs"] @ kept.conj().mT / 2, basis @ fisher @ basis.conj().mT / 2, 1
    )
    rotary_key = down @ kept
    pairs[:kept_count] -= up @ rotary_key
    # Using the mean's magnitude too would minimize the scores' error, but flattens attention and adds loss.
    pairs *= np.exp(1j * np.angle(pair_channels(moments["rotations"][..., None]))) * spec.rope.amplitude**2
    key.reshape(kv_heads, config.head_dim, -1)[:, : 2 * pair_count] = unpair_channels(pairs)
    queries = pair_channels(_get_affine_map(weights, "query"))[:kept_count]
    rotary_query = unpair_channels(queries * up.conj().repeat(config.num_heads // kv_heads, 1))
    return key, _RotaryKey(unpair_channels(rotary_key)[0], rotary_query, np.tile(eigenvalues[:, 0], 2) ** 0.5)


def _sum_rotations(hook: LayerHook, activations: dict[str, Activations]) -> Float[Array, "kv_heads head_dim"]:
    """The sum over sampled queries of RoPE's rotation from a query to its keys, weighted by attention.

    Attention computes it, given values that are 1 + 0i in each pair, rotated to their positions.
    """
    config, spec, rope = hook.config, hook.spec, hook.spec.rope
    assert rope is not None
    q, k = (split_heads(activations[name].outputs, config.head_dim) for name in ("query", "key"))
    positions = jnp.arange(k.shape[2])
    sampled = positions[::-_ROTATION_QUERY_STRIDE]
    q = apply_rope(q[:, :, sampled], sampled, rope) * config.score_scale
    q = q.reshape(len(q), spec.num_kv_heads, -1, *q.shape[2:])
    ones = jnp.ones_like(k) * (np.arange(config.head_dim) < len(compute_frequencies(rope, config.head_dim)))
    keys, values = (quantize(apply_rope(y, positions, rope), "float32") for y in (k, ones))
    state = attend_block(
        Queries(q, sampled[None], spec.window), KVBlock(keys, values, positions[None]), Backend()
    )
    return apply_rope(state.normalize(), -sampled, rope).sum((0, 2, 3))


def _get_affine_map(weights: Weights, name: str) -> Float[np.ndarray, "outputs inputs"]:
    matrix = np.asarray(weights[name], np.float64)
    return np.column_stack([matrix, np.asarray(weights.get(f"{name}_bias", 0 * matrix[:, 0]), np.float64)])
