"""Concatenates each layer's QKV and gate/up weights for inference, and splits them into the stored format."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.config.model import ModelConfig
from jaxkv.model import Variables
from jaxkv.ops.matmul import Int8Matrix

type _Weight = jax.Array | Int8Matrix


def fuse_weights(config: ModelConfig, variables: Variables) -> None:
    """Fuse `variables` in place, so that only one matrix at a time is in memory twice."""
    for layer, fused_name, sizes in _list_fusion_groups(config, variables):
        if sizes.keys() <= layer.keys():
            layer[fused_name] = jax.block_until_ready(_concatenate([layer.pop(name) for name in sizes]))


def split_weights(config: ModelConfig, variables: Variables) -> Variables:
    """The "params" of `variables` in the stored format. Split weights are returned as host arrays."""
    params = variables["params"]
    result = {
        "params": {name: dict(node) if isinstance(node, dict) else node for name, node in params.items()}
    }
    for layer, fused_name, sizes in _list_fusion_groups(config, result):
        if fused_name in layer:
            leaves, structure = jax.tree.flatten(layer.pop(fused_name))
            offsets = np.cumsum(list(sizes.values()))[:-1]
            parts = zip(*(np.split(np.asarray(leaf), offsets) for leaf in leaves), strict=True)
            layer.update(zip(sizes, (jax.tree.unflatten(structure, part) for part in parts), strict=True))
    return result


@jax.jit
def _concatenate(weights: list[_Weight]) -> _Weight:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *weights)


def _list_fusion_groups(
    config: ModelConfig, variables: Variables
) -> list[tuple[dict[str, _Weight], str, dict[str, int]]]:
    """Each layer's weights, with each fused name and the output sizes of its parts."""
    return [
        (
            variables["params"][f"layer_{index}"],
            name + suffix,
            {part + suffix: size for part, size in sizes.items()},
        )
        for index in range(config.num_layers)
        for name, sizes in config.get_fused_sizes(config.get_layer_spec(index)).items()
        for suffix in ("", "_bias")
    ]
