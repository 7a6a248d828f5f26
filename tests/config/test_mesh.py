import pytest

from jaxkv import JaxkvError
from jaxkv.config.mesh import MeshShape, parse_mesh


@pytest.mark.parametrize(
    "typed",
    [
        {"data": 2, "model": 4},
        "data=2,model=4",
        " Model = 4, data = 2 ",
        "data:2 model:4",
        '{"data": 2, "model": 4}',
    ],
)
def test_spellings(typed):
    assert parse_mesh(typed) == MeshShape(data=2, model=4)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("modle=4", "did you mean 'model'"),
        ("model=0", "model must be between"),
        ("data=-2", "data must be between"),
        ("model=2.5", "name each axis once"),
        ("2x4", "name each axis once"),
        ("data=2,data=4", "name each axis once"),
        ({"data": "two"}, "data must be a whole number"),
        (8, "mesh must be a table"),
    ],
)
def test_bad_meshes(typed, message):
    with pytest.raises(JaxkvError, match=message):
        parse_mesh(typed)


@pytest.mark.parametrize(
    ("kv_heads", "shards", "each"), [(8, 1, 8), (8, 4, 2), (2, 8, 1), (1, 8, 1), (6, 4, 3)]
)
def test_heads_are_split_or_else_repeated(kv_heads, shards, each):
    assert MeshShape(model=shards).count_heads_per_shard(kv_heads) == each
