"""Transfers weights to the devices, with the sharding and int8 quantization that `LoadOptions` selects."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from jaxkv.checkpoints.weight_fusion import fuse_weights, split_weights
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.model import ModelConfig
from jaxkv.model import Variables
from jaxkv.ops.matmul import Int8Matrix
from jaxkv.runtime.sharding import get_weight_sharding

type Weight = np.ndarray | jax.Array | Int8Matrix

_QUANTIZATION_CHUNK_ROWS = 1024


def place_weight(
    config: ModelConfig, options: LoadOptions, mesh: Mesh | None, name: str, weight: Weight
) -> jax.Array | Int8Matrix:
    """Transfer one weight, such as "layer_0.query". Each device receives only its shard."""
    if not isinstance(weight, Int8Matrix) and is_quantized_weight(options, name, weight.shape):
        weight = _quantize_matrix(np.asarray(weight))

    def transfer_array(array: np.ndarray | jax.Array) -> jax.Array:
        if mesh is None:
            return jax.device_put(array)
        sharding = get_weight_sharding(name, array.shape, config, mesh)
        if isinstance(array, np.ndarray):
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        return jax.device_put(array, sharding)

    if not isinstance(weight, Int8Matrix) and weight.dtype != config.dtype:
        weight = weight.astype(jnp.dtype(config.dtype))
    return jax.tree.map(transfer_array, weight)


def is_quantized_weight(options: LoadOptions, name: str, shape: tuple[int, ...]) -> bool:
    return options.weights is not None and len(shape) == 2 and name != "positions"


def place_variables(
    config: ModelConfig, options: LoadOptions, mesh: Mesh | None, variables: Variables
) -> Variables:
    """Convert fused or unfused `variables` to `LM`'s form. Correctly sharded weights are not copied."""
    if _is_tensor_parallel(options):
        variables = split_weights(config, variables)
    weights = traverse_util.flatten_dict(variables["params"], sep=".")
    weights = {name: place_weight(config, options, mesh, name, weight) for name, weight in weights.items()}
    variables = {"params": traverse_util.unflatten_dict(weights, sep=".")}
    del weights  # drop the references, so that fusing frees the unfused weights
    return fuse_if_unsharded(config, options, variables)


def fuse_if_unsharded(config: ModelConfig, options: LoadOptions, variables: Variables) -> Variables:
    """Fuse `variables` in place, unless a mesh shards each matrix by its own heads or channels."""
    if not _is_tensor_parallel(options):
        fuse_weights(config, variables)
    return variables


def _is_tensor_parallel(options: LoadOptions) -> bool:
    return options.mesh is not None and options.mesh.model > 1


def _quantize_matrix(matrix: np.ndarray) -> Int8Matrix:
    """Symmetric int8 quantization, with one scale for each output channel."""
    quantized = np.empty(matrix.shape, np.int8)
    scales = np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), _QUANTIZATION_CHUNK_ROWS):  # avoids a full float32 copy
        rows = slice(start, start + _QUANTIZATION_CHUNK_ROWS)
        values = matrix[rows].astype(np.float32)
        scales[rows] = np.maximum(np.abs(values).max(1), 1e-30) / 127
        quantized[rows] = np.rint(values / scales[rows, None])
    return Int8Matrix(quantized, scales)  # type: ignore[arg-type]  # host arrays until the transfer
