"""Merges a layer's KV heads by a Fisher-weighted low-rank projection of each group.

A group's shared head is the sum of `down[h] @ head[h]`, and `up[h] @ shared` approximates head h. `down` is
folded into the key or value weights, and `up` into the query or output weights, so neither adds computation.
"""

import dataclasses
import itertools

import numpy as np
from jax import Array
from jaxtyping import Float, Inexact, Int

from jaxkv.config.model import ModelConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.conversion.grouping import partition_heads
from jaxkv.conversion.layer_checkpoints import Arrays
from jaxkv.conversion.layer_hook import Activations, LayerHook, Weights
from jaxkv.ops.matmul import einsum

# This fraction of a block's mean Fisher eigenvalue is added to each one, since they are sample estimates.
_DAMPING = 0.01

type _Projections = Float[np.ndarray, "groups group_size head_dim head_dim"]
type _Group = Int[np.ndarray, " group_size"]  # indices of KV heads


def summarize_heads(
    hook: LayerHook, activations: dict[str, Activations], gradients: dict[str, Array]
) -> Arrays:
    """For "key" (before RoPE) and "value", one batch's second moments of the activations and the gradients.

    An error e in head h adds about e @ fisher[h] @ e to the loss, up to a factor common to all heads.
    """
    rope, head_dim = hook.spec.rope, hook.config.head_dim
    moments, shape = {}, (-1, hook.spec.num_kv_heads, head_dim)
    for name in gradients:
        outputs = activations[name].outputs
        if name == "key":  # without rotation, an offset common to all keys cancels in softmax
            rotated_size = 2 * len(compute_frequencies(rope, head_dim)) if rope else 0
            is_unrotated = np.arange(outputs.shape[-1]) % head_dim >= rotated_size
            outputs -= outputs.mean(1, keepdims=True) * is_unrotated
        outputs, gradient = outputs.reshape(shape), gradients[name].reshape(shape)
        moments[name] = {
            "activations": einsum("thi,tgj->higj", outputs, outputs),
            "fisher": einsum("thi,thj->hij", gradient, gradient),
        }
    return moments


def project_heads(
    config: ModelConfig, layer_index: int, weights: Weights, moments: Arrays, kv_heads: int
) -> Weights:
    """A layer's weights with `kv_heads` KV heads. The query heads are permuted into group order."""
    key_blocks, value_blocks = _split_moments(config, layer_index, moments)
    groups = _group_heads(key_blocks + value_blocks, kv_heads)

    def fold_projections(projections: _Projections, weight: np.ndarray, sum_group: bool) -> np.ndarray:
        """Apply each KV head's projection to its rows of `weight`, or to those of its query heads."""
        by_head = weight.reshape(groups.size, -1, config.head_dim, weight[0].size)
        projected = projections[:, :, None].astype(np.float32) @ by_head[groups]
        return (projected.sum(1) if sum_group else projected).reshape(-1, *weight.shape[1:])

    key_down, key_up = _stack_projections(key_blocks, groups)
    value_down, value_up = _stack_projections(value_blocks, groups)
    output = fold_projections(value_up.mT, np.asarray(weights["output"]).T, sum_group=False).T
    merged = weights | {"output": output}
    for matrix, projections in (("query", key_up.mT), ("key", key_down), ("value", value_down)):
        for name in weights.keys() & {matrix, f"{matrix}_bias"}:
            merged[name] = fold_projections(projections, np.asarray(weights[name]), matrix != "query")
    return merged


def estimate_merge_losses(
    config: ModelConfig, layer_index: int, moments: Arrays, head_counts: list[int]
) -> list[float]:
    """The loss that merging into each of `head_counts` adds: the sum of the eigenvalues that it discards."""
    blocks = list(itertools.chain(*_split_moments(config, layer_index, moments)))
    return [
        sum(x.compute_merge_cost(group) for group in _group_heads(blocks, count) for x in blocks)
        for count in head_counts
    ]


def _split_moments(
    config: ModelConfig, layer_index: int, moments: Arrays
) -> tuple[list["_BlockMoments"], list["_BlockMoments"]]:
    """The blocks of the keys, and those of the values."""
    key_bases, value_basis = _get_key_bases(config, layer_index), np.eye(config.head_dim)[None]
    key_blocks = [_BlockMoments.from_moments(basis, moments["key"], config.qk_norm) for basis in key_bases]
    return key_blocks, [_BlockMoments.from_moments(value_basis, moments["value"])]


def _group_heads(blocks: list["_BlockMoments"], group_count: int) -> Int[np.ndarray, "groups group_size"]:
    costs = np.zeros((blocks[0].fisher_sqrt.shape[1],) * 2)
    if 1 < group_count < len(costs):
        for a, b in itertools.combinations(range(len(costs)), 2):
            costs[a, b] = costs[b, a] = sum(x.compute_merge_cost(np.array([a, b])) for x in blocks)
    return partition_heads(costs, group_count)


def _get_key_bases(
    config: ModelConfig, layer_index: int
) -> list[Inexact[np.ndarray, "blocks width head_dim"]]:
    """Bases for blocks of key channels. A projection folds into the query only if it is block-diagonal.

    Only a complex scalar commutes with the rotation of a RoPE pair, so each pair is one complex channel.
    A key norm has a scale per channel, so under one each unrotated channel is also its own block.
    """
    rope, channels = config.get_layer_spec(layer_index).rope, np.eye(config.head_dim)
    pair_count = len(compute_frequencies(rope, config.head_dim)) if rope else 0
    real, imaginary, unrotated = np.split(channels, [pair_count, 2 * pair_count])
    bases = (real + 1j * imaginary)[:, None], unrotated[:, None] if config.qk_norm else unrotated[None]
    return [basis for basis in bases if basis.size]


@dataclasses.dataclass(frozen=True)
class _BlockMoments:
    """Second moments per block of channels, in coordinates where squared error approximates added loss."""

    basis: Inexact[np.ndarray, "blocks width head_dim"]
    fisher_sqrt: Inexact[np.ndarray, "blocks kv_heads width width"]  # maps to those coordinates
    weighted_moments: Inexact[np.ndarray, "blocks kv_heads width kv_heads width"]
    has_norm: bool  # a norm follows, and only a sign flip commutes with it

    @classmethod
    def from_moments(cls, basis: np.ndarray, moments: Arrays, has_norm: bool = False) -> "_BlockMoments":
        def change_basis(subscripts: str, transform: np.ndarray, matrices: np.ndarray) -> np.ndarray:
            result = np.einsum(subscripts, transform, matrices, transform.conj(), optimize=True)
            return result.real if has_norm else result

        activations = change_basis("bwi,higj,bvj->bhwgv", basis, moments["activations"])
        # A complex error is divided between the two real channels of its pair.
        fisher = change_basis("bwi,hij,bvj->bhwv", basis, moments["fisher"]) / (1 + np.iscomplexobj(basis))
        eigenvalues, eigenvectors = np.linalg.eigh(fisher)
        # The last two terms keep the matrix invertible if a head, or the whole layer, has zero gradient.
        eigenvalues += _DAMPING * eigenvalues.mean(-1, keepdims=True) + 1e-6 * eigenvalues.mean() + 1e-30
        fisher_sqrt = eigenvectors * np.sqrt(eigenvalues)[..., None, :] @ _conjugate_transpose(eigenvectors)
        weighted_moments = change_basis("bhxw,bhwgv,bgyv->bhxgy", fisher_sqrt, activations)
        return cls(basis, fisher_sqrt, weighted_moments, has_norm)

    def compute_merge_cost(self, group: _Group) -> float:
        """The sum of the eigenvalues that merging `group` into one head discards."""
        return float(np.linalg.eigvalsh(self._get_group_moments(group))[:, : -self.basis.shape[1]].sum())

    def compute_projections(self, group: _Group) -> Float[np.ndarray, "2 group_size head_dim head_dim"]:
        """`down` and `up` for the heads in `group`."""
        (block_count, width, _), fisher_sqrt = self.basis.shape, self.fisher_sqrt[:, group]
        shape = block_count, len(group), width, width
        components = np.linalg.eigh(self._get_group_moments(group))[1][..., -width:].reshape(shape)
        subspace = np.linalg.qr(np.linalg.solve(fisher_sqrt, components).reshape(block_count, -1, width)).Q
        # Any basis of the subspace gives the same model. The orthogonal one nearest to the heads' own
        # (Procrustes) preserves their scale, which suits low-precision weights, a quantized cache and
        # further training.
        identities = np.tile(np.eye(width), (len(group), 1))
        left, _, right = np.linalg.svd(_conjugate_transpose(subspace) @ identities)
        up = (subspace @ left @ right * len(group) ** 0.5).reshape(shape)
        inverse = np.linalg.pinv((fisher_sqrt @ up).reshape(subspace.shape))
        down = _conjugate_transpose(_conjugate_transpose(inverse).reshape(shape)) @ fisher_sqrt
        both = np.stack([down, np.where(up < 0, -1, 1) if self.has_norm else up])
        return np.einsum("bwi,mbhwv,bvj->mhij", self.basis.conj(), both, self.basis, optimize=True).real

    def _get_group_moments(self, group: _Group) -> np.ndarray:
        size = len(group) * self.basis.shape[1]
        return self.weighted_moments[:, group][:, :, :, group].reshape(-1, size, size)


def _stack_projections(
    blocks: list[_BlockMoments], groups: Int[np.ndarray, "groups group_size"]
) -> tuple[_Projections, _Projections]:
    """`down` and `up` for every group, summed over `blocks`, which cover disjoint channels."""
    down, up = np.stack([np.sum([x.compute_projections(group) for x in blocks], 0) for group in groups], 1)
    return down, up


def _conjugate_transpose(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().mT
