"""Decoding on 8 virtual devices against one."""

import re

import jax
import pytest

import jaxkv
from jaxkv.config.mesh import parse_mesh
from jaxkv.decode import decode
from jaxkv.errors import JaxkvError
from tests.helpers import (
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
    run_engine,
)

MESH = {"data": 2, "model": 4}
PROMPTS = [
    create_random_tokens(18),
    [*create_random_tokens(18), 3],
    [4],
    create_random_tokens(9, 2),
    create_random_tokens(3, 3),
]


def create_config(kv_heads):
    return create_tiny_config(num_heads=8, num_kv_heads=kv_heads, head_dim=8, window=24, global_layers=[1])


@pytest.mark.parametrize("kv_heads", [8, 2, 1], ids=["mha", "gqa", "mqa"])
def test_sharded_decoding_equals_one_device_and_never_moves_the_cache(kv_heads):
    single, sharded = (
        create_tiny_lm(create_config(kv_heads)),
        create_tiny_lm(create_config(kv_heads), mesh=MESH, max_batch=4),
    )
    engine = sharded.engine()
    for prompt in PROMPTS:
        engine.add_request(prompt, temperature=0, max_new_tokens=12)
    results = {index: completion.tokens for index, completion in run_engine(engine).items()}
    assert results == {index: generate_uncached(single, prompt, 12) for index, prompt in enumerate(PROMPTS)}

    shard_bytes = sum(
        x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(engine.runner.cache.layers)
    )
    shard = parse_mesh(MESH).shard_layout(single.get_cache_layout(4, 64))
    assert shard_bytes == shard.nbytes - shard.lengths.nbytes
    (loop,) = (program.result() for key, program in sharded.functions._compiled.items() if key[0] is decode)
    collectives = re.findall(
        r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", loop.as_text()
    )
    assert collectives
    assert not [shapes for shapes in collectives if re.search(r"\b(24|64),8\]", shapes)]


def test_weights_load_directly_into_their_shards(tmp_path):
    create_tiny_lm(create_config(8)).save(tmp_path / "model")
    layer = jaxkv.load(tmp_path / "model", mesh=MESH).variables["params"]["layer_0"]
    assert layer["query"].addressable_shards[0].data.shape == (16, 32)
    assert layer["down"].addressable_shards[0].data.shape == (32, 12)


@pytest.mark.parametrize(
    ("mesh", "message"), [({"model": 3}, "must divide the 8 query heads"), ({"data": 16}, "needs 16 devices")]
)
def test_an_impossible_mesh_is_rejected(mesh, message):
    with pytest.raises(JaxkvError, match=message):
        create_tiny_lm(create_config(2), mesh=mesh)
