import itertools

import jax
import numpy as np
import pytest

from jaxkv.config.layer_spec import RopeConfig
from jaxkv.conversion.baselines import pool_heads
from jaxkv.conversion.grouping import partition_heads
from jaxkv.conversion.projection import project_heads
from tests.helpers import (
    GPT2_KIND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
)

SHAPE = {"num_layers": 1, "num_heads": 8, "num_kv_heads": 2, "head_dim": 8, "qkv_bias": True}
ARCHITECTURES = {
    "learned positions": GPT2_KIND,
    "partial RoPE": {"rope": RopeConfig(fraction=0.5), "attention_softcap": 3.0},
    "QK norm": {"rope": RopeConfig(fraction=0.5), "qk_norm": True},
}


def sample_key_basis(config, generator):
    """A random change of basis for a key that the query can invert."""
    if config.qk_norm:
        return np.diag(generator.choice([-1, 1], 6)[[0, 1, 0, 1, 2, 3, 4, 5]])
    basis = generator.normal(size=(8, 8)) + 3 * np.eye(8)
    if config.positions == "rope":
        basis[:4] = basis[:, :4] = 0
        cos, sin = (np.diag(generator.normal(size=2)) for _ in range(2))
        basis[:4, :4] = np.block([[cos, -sin], [sin, cos]])
    return basis


def duplicate_kv_heads(config, weights):
    """An equivalent layer with four KV heads: heads 2 and 3 duplicate heads 0 and 1 in other bases."""
    generator, weights = np.random.default_rng(0), jax.device_get(weights)
    keys = [sample_key_basis(config, generator) for _ in range(4)]
    values = generator.normal(size=(4, 8, 8)) + 3 * np.eye(8)
    maps = {"key": keys, "value": values, "query": np.linalg.inv(keys).mT, "output": np.linalg.inv(values).mT}
    duplicated = dict(weights)
    for name in weights.keys() & {*maps, "key_bias", "value_bias", "query_bias"}:
        kind, rows = name.removesuffix("_bias"), weights[name].T if name == "output" else weights[name]
        heads = rows.reshape(-1, 8, rows[0].size)
        source_heads = [[0], [1], [0], [1]] if kind in ("key", "value") else [[0, 1], [4, 5], [2, 3], [6, 7]]
        mapped = [m @ heads[indices] for m, indices in zip(maps[kind], source_heads, strict=True)]
        rows = np.reshape(mapped, (-1, *rows.shape[1:]))
        duplicated[name] = np.float32(rows.T if name == "output" else rows)
    return duplicated


def create_moments(weights):
    """The moments for inputs with identity covariance, and random gradients."""
    moments, gradients = {}, np.random.default_rng(1).normal(size=(4, 8, 20))
    for name in ("key", "value"):
        rows = np.column_stack([weights[name], weights[f"{name}_bias"]]).astype(np.float64)
        moments[name] = {
            "activations": (rows @ rows.T).reshape(4, 8, 4, 8),
            "fisher": gradients @ gradients.mT,
        }
    return moments


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_heads_equal_up_to_basis_merge_losslessly(kind):
    config, tokens = create_tiny_config(**SHAPE | ARCHITECTURES[kind]), create_random_tokens(30)
    params = create_random_variables(config)["params"]
    duplicated = duplicate_kv_heads(config, params["layer_0"])

    def compute_logits(layer):
        return compute_uncached_logits(config, {"params": params | {"layer_0": layer}}, tokens)

    duplicated_config = config.replace(num_kv_heads=4)
    expected = compute_logits(params["layer_0"])
    np.testing.assert_allclose(
        compute_logits(project_heads(duplicated_config, 0, duplicated, create_moments(duplicated), 2)),
        expected,
        atol=2e-4,
    )
    assert (
        np.abs(compute_logits(pool_heads(duplicated_config, duplicated, 2, "mean", None)) - expected).max()
        > 0.5
    )


def test_projection_preserves_only_head_with_nonzero_fisher():
    config = create_tiny_config(**SHAPE | GPT2_KIND | {"num_heads": 4, "num_kv_heads": 4})
    weights = jax.device_get(create_random_variables(config)["params"]["layer_0"])
    fisher_mask = np.array([0, 0, 1, 0])[:, None, None]
    moments = {name: m | {"fisher": m["fisher"] * fisher_mask} for name, m in create_moments(weights).items()}
    merged, head = project_heads(config, 0, weights, moments, 1), slice(16, 24)
    actual = merged["output"][:, head] @ merged["value"], merged["query"][head].T @ merged["key"]
    expected = (
        weights["output"][:, head] @ weights["value"][head],
        weights["query"][head].T @ weights["key"][head],
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("group_count", [1, 2, 3, 6])
def test_partition_is_locally_optimal_under_swaps(group_count):
    costs = np.triu(np.random.default_rng(group_count).random((6, 6)), 1)
    costs += costs.T
    order = partition_heads(costs, group_count).ravel()

    def sum_costs(order):
        return sum(costs[np.ix_(group, group)].sum() for group in order.reshape(group_count, -1))

    assert sorted(order) == list(range(6))
    for a, b in itertools.combinations(range(6), 2):
        swapped = order.copy()
        swapped[[a, b]] = order[[b, a]]
        assert sum_costs(swapped) >= sum_costs(order) - 1e-9


def test_baselines_pool_adjacent_heads():
    config = create_tiny_config(num_kv_heads=4, head_dim=2, qkv_bias=True)
    rows = np.arange(8.0)
    weights = {"key": rows[:, None] * np.ones(500), "value_bias": rows, "query": rows}
    mean, first, random = (
        pool_heads(config, weights, 2, method, np.random.default_rng(0))
        for method in ("mean", "first", "random")
    )
    assert mean["key"][:, 0].tolist() == mean["value_bias"].tolist() == [1, 2, 5, 6]
    assert first["key"][:, 0].tolist() == first["value_bias"].tolist() == [0, 1, 4, 5]
    assert random["key"].shape == (4, 500) and random["key"].std() == pytest.approx(rows.std(), rel=0.1)
    assert not random["value_bias"].any() and random["query"] is rows
