"""Training's shardings: sequences over all devices, and weights and optimizer state over the model axis."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.config.mesh import MeshLike
from jaxkv.runtime.sharding import get_replicated_sharding, make_mesh
from jaxkv.training.optimizer import PyTree
from jaxkv.training.step import Batch


@dataclasses.dataclass(frozen=True)
class TrainingSharding:
    mesh: Mesh

    @classmethod
    def create(cls, mesh: MeshLike) -> "TrainingSharding":
        """The default is data parallelism over all accelerators, or over all processes on the CPU."""
        if mesh is None and (jax.default_backend() != "cpu" or jax.process_count() > 1):
            mesh = {"data": jax.device_count()}
        return cls(make_mesh(mesh))

    @property
    def replicated(self) -> NamedSharding:
        return get_replicated_sharding(self.mesh)

    @property
    def kernel_mesh(self) -> Mesh | None:
        """For `Backend.mesh`. Kernels shard sequences over "data" only, so that axis spans all devices."""
        if self.mesh.size == 1:
            return None
        return Mesh(self.mesh.devices.reshape(-1, 1), self.mesh.axis_names, self.mesh.axis_types)

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None, None, ("data", "model")))

    def get_weight_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """A matrix, or its optimizer state, is sharded along its first axis that the model axis divides."""
        shard_count = self.mesh.shape["model"]
        axis = next((axis for axis, size in enumerate(shape) if size % shard_count == 0), None)
        if axis is None or shard_count == 1 or len(shape) < 2:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, "model"))

    def shard_weight(self, weight: np.ndarray) -> jax.Array:
        return _shard_array(weight, self.get_weight_sharding(weight.shape))

    def shard_batches(
        self,
        tokens: np.ndarray,
        loss_mask: np.ndarray,
        step_count: int,
        batch_size: int,
        microbatch_count: int,
    ) -> Batch:
        """Sequences as [steps, microbatches, batch, ...], padded with empty ones to shard evenly."""

        def shard_field(x: np.ndarray) -> jax.Array:
            x = _pad_to_multiple(x, 0, step_count * batch_size).reshape(step_count, batch_size, *x.shape[1:])
            x = _pad_to_multiple(x, 1, microbatch_count * self.mesh.size)
            return _shard_array(
                x.reshape(step_count, microbatch_count, -1, *x.shape[2:]), self.batch_sharding
            )

        return Batch(shard_field(tokens), shard_field(loss_mask))

    def describe_batches(
        self, context: int, step_count: int, batch_size: int, microbatch_count: int
    ) -> PyTree:
        """The result of `shard_batches` as `ShapeDtypeStruct`s, with nothing allocated."""
        per_device = math.ceil(batch_size / (microbatch_count * self.mesh.size))
        shape = step_count, microbatch_count, per_device * self.mesh.size
        return Batch._make(
            jax.ShapeDtypeStruct((*shape, length), dtype, sharding=self.batch_sharding)
            for length, dtype in ((context + 1, np.int32), (context, np.bool))
        )

    def describe_weights(self, weights: PyTree) -> PyTree:
        """The result of `shard_weight` for each array of a pytree, as `ShapeDtypeStruct`s."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.get_weight_sharding(x.shape)),
            weights,
        )


def _shard_array(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _pad_to_multiple(x: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    return np.pad(x, [(0, -size % multiple * (index == axis)) for index, size in enumerate(x.shape)])
