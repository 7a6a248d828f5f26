import dataclasses

import numpy as np
import pytest

import jaxkv
from jaxkv.config.cache_layout import BudgetedShape, LayerShape, create_layout
from jaxkv.config.kv_budget import apply_budget
from jaxkv.config.mesh import MeshShape
from tests.helpers import create_tiny_config


@pytest.mark.parametrize("seed", range(40))
def test_calibration_never_changes_the_bytes(seed):
    generator = np.random.default_rng(seed)
    budget, shard_count = int(generator.integers(32, 1500)), int(generator.choice([1, 2, 3, 4]))
    max_length = budget + int(generator.integers(1, 4000))
    kinds = [LayerShape(4, 16, 16), LayerShape(4, 16, 16, 700), LayerShape(2, 16, 0), LayerShape(1, 48, 0)]
    layers = [kinds[index] for index in generator.integers(4, size=8)]
    shares = [(generator.random(x.kv_heads if x.value_dim else 1) ** 4).round(1).tolist() for x in layers]
    equal, calibrated = (
        create_layout(apply_budget(layers, budget, max_length, shard_count, x), 2, max_length, "int4")
        for x in (None, shares)
    )
    mesh = MeshShape(model=shard_count)
    assert calibrated.nbytes == equal.nbytes
    assert mesh.shard_layout(calibrated).nbytes == mesh.shard_layout(equal).nbytes
    for layer, original in zip(equal.layers, layers, strict=True):
        assert isinstance(layer, BudgetedShape) == (original.count_slots(max_length) > budget)
        assert layer is original or budget * 7 / 8 <= layer.capacities[0] <= budget
    for layer in (x for x in calibrated.layers if isinstance(x, BudgetedShape)):
        assert min(np.subtract(layer.capacities, layer.max_pinned_counts)) >= 4
        assert (
            max(layer.capacities)
            < dataclasses.replace(kinds[0], window=layer.window).count_slots(max_length) + 64
        )


def test_capacities_follow_the_shares():
    (layer,) = apply_budget([LayerShape(4, 8, 8)], 256, 4096, shares=[[0.0, 0.05, 0.2, 0.45]])
    assert layer.capacities == (96, 96, 256, 576)


def test_the_sizer_counts_the_prompt_that_is_being_compressed():
    config = create_tiny_config(max_context=4096)
    size = jaxkv.cache_size(config, batch=8, kv_budget="1k", device="16GB")
    assert size.kv_bytes * 4 == jaxkv.cache_size(config, batch=8).kv_bytes
    assert size.prefill_bytes == jaxkv.cache_size(config).allocated_bytes
    assert size.fit.cache_bytes == size.allocated_bytes + size.prefill_bytes
    assert "1,024 slots" in repr(size)
    assert jaxkv.cache_size(config, kv_budget=4096).allocated_bytes == size.prefill_bytes
    within_budget = jaxkv.cache_size(config, batch=8, context=1024, kv_budget=1024, device="16GB")
    assert within_budget.fit.longest_context == size.fit.longest_context
