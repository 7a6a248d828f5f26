"""XLA cannot partition a kernel, so on a mesh each device runs it on its own sequences and heads."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxkv.attention import Queries

BY_SEQUENCE, BY_SEQUENCE_AND_HEAD = PartitionSpec("data"), PartitionSpec("data", "model")


def is_evenly_sharded(mesh: Mesh | None, queries: Queries) -> bool:
    batch_size, kv_heads = queries.vectors.shape[:2]
    return mesh is None or batch_size % mesh.shape["data"] == kv_heads % mesh.shape["model"] == 0


def shard_kernel(
    kernel: Callable[..., Any], mesh: Mesh | None, *in_specs: PartitionSpec
) -> Callable[..., Any]:
    """`kernel` on each shard. Its results' first two axes must be the sequences and the KV heads."""
    if mesh is None:
        return kernel
    return jax.shard_map(
        kernel, mesh=mesh, in_specs=in_specs, out_specs=BY_SEQUENCE_AND_HEAD, check_vma=False
    )
