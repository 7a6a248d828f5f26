"""Shards the weights and the cache: sequences over "data", and heads and MLP channels over "model"."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxkv.config.cache_layout import BudgetedShape, BufferSpec, CacheLayout
from jaxkv.config.mesh import MeshLike, MeshShape, parse_mesh
from jaxkv.config.model import ModelConfig
from jaxkv.errors import JaxkvError

_CACHE_AXES = {"batch": "data", "kv_head": "model", "kv_head_channel": "model"}
_BUDGETED_CACHE_AXES = {"batch": "data", "slot": "model"}
_SHARDED_BY_INPUT = ("output", "deltanet_output", "down")
_KV_MATRICES = ("key", "value", "key_up", "value_up")
_SHARDED_BY_OUTPUT = (
    *_KV_MATRICES,
    "query",
    "output_gate",
    "deltanet_qkv",
    "deltanet_gate",
    "gate",
    "up",
    "embedding",
    "head",
    "per_layer_embedding",
)


def make_mesh(mesh: MeshLike, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """The JAX mesh for `{"data": 2, "model": 4}`, over the first of `devices` or of all hosts' devices."""
    shape, devices = parse_mesh(mesh), devices or jax.devices()
    if shape.device_count > len(devices):
        raise JaxkvError(f"the mesh {shape} needs {shape.device_count} devices, and there are {len(devices)}")
    sizes = shape.data, shape.model
    return jax.make_mesh(
        sizes, ("data", "model"), (AxisType.Auto,) * 2, devices=devices[: shape.device_count]
    )


def adapt_layout(layout: CacheLayout, merges_heads: bool, mesh: MeshShape) -> CacheLayout:
    """`layout` as a device stores it. KV heads without a budget repeat until the mesh divides them."""
    layers = tuple(
        layer
        if isinstance(layer, BudgetedShape)
        else dataclasses.replace(layer, kv_heads=mesh.count_heads_per_shard(layer.kv_heads) * mesh.model)
        for layer in layout.layers
    )
    return dataclasses.replace(layout, layers=layers, merged_heads=merges_heads)


def get_buffer_sharding(buffer: BufferSpec, mesh: Mesh) -> NamedSharding:
    mesh_axes = _BUDGETED_CACHE_AXES if "block" in buffer.axes else _CACHE_AXES
    return _shard_divisible_axes(mesh, buffer.shape, [mesh_axes.get(axis) for axis in buffer.axes])


def get_weight_sharding(name: str, shape: tuple[int, ...], config: ModelConfig, mesh: Mesh) -> NamedSharding:
    """Tensor parallelism: a layer's first matmuls shard their outputs, and its second ones their inputs."""
    kind = name.rpartition(".")[2].removesuffix("_bias")
    splits_head = (
        kind in _KV_MATRICES
        and shape[0] // (config.value_size if kind == "value_up" else config.head_dim) % mesh.shape["model"]
    )
    by_output = "model" if kind in _SHARDED_BY_OUTPUT and not splits_head else None
    return _shard_divisible_axes(mesh, shape, [by_output, "model" if kind in _SHARDED_BY_INPUT else None])


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def _shard_divisible_axes(mesh: Mesh, shape: tuple[int, ...], axes: list[str | None]) -> NamedSharding:
    divisible_axes = (
        axis if axis and size % mesh.shape[axis] == 0 else None
        for size, axis in zip(shape, axes, strict=False)
    )
    return NamedSharding(mesh, PartitionSpec(*divisible_axes))
