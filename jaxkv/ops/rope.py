"""Rotary positions. Channel i of a head is paired with channel i + half, as in transformers."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.model import ModelConfig
from jaxkv.config.rope import compute_frequencies

type Sinusoids = tuple[Array, Array]  # the cosines and the sines


def apply_rope(
    x: Float[Array, "... head_dim"], positions: Int[Array, "..."], rope: RopeConfig
) -> Float[Array, "... head_dim"]:
    """Rotate `x` by `positions`, which broadcast against its leading axes. Angles are always float32."""
    return rotate_pairs(x, *compute_sinusoids(positions, rope, x.shape[-1]))


def compute_sinusoids(positions: Int[Array, "..."], rope: RopeConfig, head_dim: int) -> Sinusoids:
    angles = positions[..., None].astype(jnp.float32) * compute_frequencies(rope, head_dim)
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def rotate_pairs(x: Array, cos: Float[Array, "... pairs"], sin: Float[Array, "... pairs"]) -> Array:
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*rotated, jnp.broadcast_to(rest, (*rotated[0].shape[:-1], rest.shape[-1]))], -1)


def compute_query_scale(config: ModelConfig, positions: Int[Array, "..."]) -> Float[Array, "..."] | float:
    """The factor of the attention scores of the queries at `positions`."""
    if not config.query_scale_slope or not config.query_scale_interval:
        return config.score_scale
    interval_count = (positions // config.query_scale_interval).astype(jnp.float32)
    return config.score_scale * (1 + config.query_scale_slope * jnp.log1p(interval_count))
