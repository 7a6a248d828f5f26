"""A device mesh as plain data, and what each device holds of the cache."""

import dataclasses
import math
import re
from collections.abc import Mapping

from jaxkv.config.cache_layout import BudgetedShape, CacheLayout, LayerShape, RecurrentShape
from jaxkv.config.validation import Count, parse_table, validate_fields
from jaxkv.errors import JaxkvError


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """Devices along each axis: sequences are sharded over `data`, and heads over `model`."""

    data: Count = 1
    model: Count = 1

    def __post_init__(self) -> None:
        validate_fields(self)

    def __str__(self) -> str:
        return f"data={self.data},model={self.model}"

    @property
    def device_count(self) -> int:
        return self.data * self.model

    def check_heads(self, num_heads: int) -> None:
        if num_heads % self.model:
            raise JaxkvError(f"the mesh's model axis ({self.model}) must divide the {num_heads} query heads")

    def count_sequences_per_shard(self, batch: int) -> int:
        """A batch that the data axis does not divide is padded with empty sequences."""
        return -(-batch // self.data)

    def pad_batch_size(self, batch: int) -> int:
        return self.count_sequences_per_shard(batch) * self.data

    def count_heads_per_shard(self, kv_heads: int) -> int:
        """KV heads are repeated until the model axis divides them: MQA puts its one head on every device."""
        return kv_heads // math.gcd(kv_heads, self.model)

    def shard_layout(self, layout: CacheLayout) -> CacheLayout:
        """The part of a cache that one device holds."""
        shards = {layer: self._shard_layer(layer) for layer in set(layout.layers)}
        layers = tuple(shards[layer] for layer in layout.layers)
        return dataclasses.replace(layout, layers=layers, batch=self.count_sequences_per_shard(layout.batch))

    def _shard_layer(self, layer: LayerShape) -> LayerShape:
        if isinstance(layer, RecurrentShape):  # heads that the model axis does not divide are replicated
            heads, key_dim, value_dim = layer.state_shape
            heads = heads if heads % self.model else heads // self.model
            return dataclasses.replace(layer, state_shape=(heads, key_dim, value_dim))
        if not isinstance(layer, BudgetedShape):
            return dataclasses.replace(layer, kv_heads=self.count_heads_per_shard(layer.kv_heads))
        # Heads differ in capacity, so each device holds an equal part of every block instead.
        capacities = tuple(capacity // self.model for capacity in layer.capacities)
        return dataclasses.replace(layer, capacities=capacities, block_size=layer.block_size // self.model)


MeshLike = MeshShape | Mapping[str, int] | str | None


def parse_mesh(mesh: MeshLike) -> MeshShape:
    """The mesh given as `{"data": 2, "model": 4}` or `"data=2,model=4"`. None is one device."""
    if isinstance(mesh, MeshShape):
        return mesh
    if isinstance(mesh, str):
        axis = r"([a-z]+)\W*?[=:]\s*(-?[0-9]{1,9})\b"
        sizes = re.findall(axis, mesh.lower())
        if re.sub(axis, "", mesh.lower()).strip(",; {}'\"") or len(dict(sizes)) < len(sizes):
            raise JaxkvError(f"mesh must name each axis once, as in data=2,model=4, not {mesh!r}")
        mesh = {name: int(size) for name, size in sizes}
    return parse_table(MeshShape, {} if mesh is None else mesh, "mesh")
