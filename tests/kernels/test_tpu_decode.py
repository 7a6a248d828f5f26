"""The TPU decode kernel, interpreted on the CPU and lowered for a TPU v5e."""

import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jaxkv.attention import Queries
from jaxkv.cache import allocate
from jaxkv.config.cache_layout import CacheLayout, LayerShape
from jaxkv.config.load_options import LoadOptions
from jaxkv.errors import JaxkvError
from jaxkv.kernels import tpu_decode
from jaxkv.kernels.checking import KernelChecker
from jaxkv.kernels.registry import require_kernel
from jaxkv.kernels.tpu_decode import Tiling, TpuDecodeKernel
from jaxkv.kernels.workload import Workload
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.sharding import make_mesh
from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm, generate_uncached

TPU = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
LENGTHS = np.int32([0, 1, 128, 129, 600, 768])


@dataclasses.dataclass(frozen=True)
class Step:
    kv_heads: int = 2
    group: int = 2
    query_length: int = 1
    head_dim: int = 64
    dtype: str = "float32"
    kv_dtypes: tuple[str, str] | None = None
    capacity: int = 768
    page_size: int | None = None
    window: int | None = None
    softcap: float | None = None

    def create_abstract_inputs(self, **cache_changes):
        batch_size, layer = len(LENGTHS), LayerShape(self.kv_heads, self.head_dim, self.head_dim, self.window)
        layout = CacheLayout((layer,), batch_size, self.capacity, *(self.kv_dtypes or [self.dtype] * 2))
        if self.page_size:
            pages = 1 + batch_size * self.capacity // self.page_size
            layout = dataclasses.replace(layout, page_size=self.page_size, pages=pages)
        cache = jax.eval_shape(lambda: allocate(layout, Backend("tpu")).replace(**cache_changes).get_layer(0))
        shape = batch_size, self.kv_heads, self.group, self.query_length, self.head_dim
        positions = np.zeros((1, self.query_length), np.int32)
        queries = Queries(jax.ShapeDtypeStruct(shape, self.dtype), positions, self.window, self.softcap)
        return queries, cache.replace(has_step_tokens=self.query_length == 1)


STEPS = {
    "gqa": Step(kv_heads=3, group=3, dtype="bfloat16"),
    "mqa_softcap": Step(kv_heads=1, group=9, head_dim=128, softcap=2.0),
    "two_head_blocks": Step(kv_heads=4, group=7, query_length=5),
    "ring": Step(window=128),
    "pages": Step(page_size=16),
    "large_pages": Step(page_size=384, dtype="bfloat16"),
    "int8": Step(kv_dtypes=("int8", "int8"), dtype="bfloat16"),
    "int8_pages": Step(kv_dtypes=("int8", "int8"), page_size=64, query_length=3),
    "int8_values": Step(kv_dtypes=("bfloat16", "int8"), kv_heads=1),
}


@pytest.fixture(autouse=True)
def emulate_tpu(monkeypatch):
    monkeypatch.setenv("JAXKV_EMULATE", "tpu")


def attend_cache(queries, cache, mesh=None):
    return TpuDecodeKernel().attend_cache(queries, cache, Backend("tpu", mesh))


def fill_cache(cache, copy_size, generator):
    """Random buffers in which every unfilled block is NaN, and their keys and values as float64."""
    (layer,), addressing, batch_size = cache.layout.layers, cache.addressing, len(LENGTHS)
    segment_count, entry_count = len(cache.buffers["keys"]), cache.slot_count // addressing.segment_size
    segments = np.arange(batch_size)[:, None]
    if addressing.segments is not None:
        segments = generator.permutation(segment_count)[: batch_size * entry_count].reshape(batch_size, -1)
        is_used = np.arange(entry_count) * addressing.segment_size < LENGTHS[:, None]
        addressing = addressing.replace(segments=np.where(is_used, segments, -1).astype(np.int32))
    is_unfilled = np.ones((segment_count, addressing.segment_size), bool)
    is_past_end = np.arange(cache.slot_count) // copy_size * copy_size >= LENGTHS[:, None]
    is_unfilled[segments] = is_past_end.reshape(*segments.shape, -1)

    buffers, dequantized = {}, []
    for name in ("key", "value"):
        shape, dtype = (*is_unfilled.shape, layer.kv_heads, layer.key_dim), cache.buffers[f"{name}s"].dtype
        if dtype == np.int8:
            data = generator.integers(-127, 128, shape, np.int8)
            scales = generator.uniform(0.005, 0.02, (*shape[:-1], 1)).astype(np.float32)
            scales[is_unfilled] = np.nan
            buffers[f"{name}_scales"] = scales.transpose(0, 2, 3, 1)
        else:
            data, scales = generator.standard_normal(shape, np.float32).astype(dtype), 1
            data[is_unfilled] = np.nan
        buffers[f"{name}s"] = data.reshape(*is_unfilled.shape, -1)
        dequantized.append((data.astype(float) * scales)[segments].reshape(batch_size, -1, *shape[2:]))
    return cache.replace(buffers=buffers, lengths=LENGTHS, addressing=addressing), *dequantized


def assert_matches_numpy(step, mesh=None, **cache_changes):
    generator, (queries, cache) = np.random.default_rng(0), step.create_abstract_inputs(**cache_changes)
    vectors = generator.normal(0, 2 / step.head_dim**0.5, queries.vectors.shape).astype(jnp.dtype(step.dtype))
    copy_size = tpu_decode.choose_tiling(queries, cache, Backend("tpu", mesh)).copy_size
    cache, keys, values = fill_cache(cache, copy_size, generator)
    state = jax.jit(attend_cache, static_argnums=2)(queries.replace(vectors=vectors), cache, mesh)
    max_score, denominator, accumulator = jax.device_get(state)

    assert np.isfinite(max_score[0]).all() and not denominator[0].any() and not accumulator[0].any()
    for index, length in enumerate(LENGTHS[1:], 1):
        k, v = (x[index, :length].swapaxes(0, 1)[:, None] for x in (keys, values))
        scores = vectors[index].astype(float) @ k.mT
        weights = np.exp(step.softcap * np.tanh(scores / step.softcap) if step.softcap else scores)
        sums, tolerance = weights.sum(-1, keepdims=True), 1e-5 if step.dtype == "float32" else 0.01
        np.testing.assert_allclose(max_score[index] + np.log(denominator[index]), np.log(sums), atol=1e-5)
        np.testing.assert_allclose(
            accumulator[index] / denominator[index], weights / sums @ v, atol=tolerance
        )


@pytest.mark.parametrize("name", STEPS)
def test_kernel_matches_numpy_and_uses_no_unfilled_block(name):
    assert_matches_numpy(STEPS[name])


def test_kernel_reads_the_sequences_of_a_sub_batch():
    assert_matches_numpy(Step(), batch_indices=jnp.arange(len(LENGTHS)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("int8", {"data": 2, "model": 2}), ("pages", {"model": 2})])
def test_kernel_matches_numpy_on_a_mesh(name, mesh):
    assert_matches_numpy(dataclasses.replace(STEPS[name], kv_heads=4), make_mesh(mesh))


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (0, [[0, 0], [0, 0], [0, 0]]),
        (16, [[0, 0], [0, 0], [0, 0]]),
        (33, [[0, 1], [2, 1], [2, 1]]),
        (96, [[0, 1], [2, 3], [4, 5]]),
    ],
)
def test_copies_past_the_length_repeat_the_previous_index(length, expected):
    tiling = Tiling(head_count=1, copy_size=16, copy_count=2)
    indices = [
        [tpu_decode.get_copy_index(tiling, copy, step, length) for copy in (0, 1)] for step in range(3)
    ]
    np.testing.assert_array_equal(indices, expected)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (Step(kv_heads=32, group=1, head_dim=128, capacity=4096), Tiling(16, 128, 1)),
        (Step(kv_heads=32, group=1, head_dim=128, capacity=4096, dtype="bfloat16"), Tiling(16, 256, 1)),
        (Step(kv_heads=25, group=1, capacity=1024), Tiling(25, 128, 1)),
        (Step(kv_heads=6, group=4, query_length=8, capacity=1024), Tiling(2, 512, 1)),
        (Step(page_size=16), Tiling(2, 16, 8)),
    ],
)
def test_tiling_is_lane_aligned_and_bounded(step, expected):
    assert tpu_decode.choose_tiling(*step.create_abstract_inputs(), Backend("tpu")) == expected


@pytest.mark.parametrize(
    "step",
    [
        Step(query_length=16),
        Step(query_length=2, window=128),
        Step(kv_heads=1, group=71, query_length=2),
        Step(capacity=200),
        Step(page_size=8),
        Step(page_size=16, capacity=2**19),
        Step(kv_dtypes=("int8", "int4")),
        Step(kv_dtypes=("fp8", "fp8")),
        Step(kv_dtypes=("float16", "float16")),
    ],
)
def test_unsupported_steps_are_left_to_xla(step):
    assert jax.eval_shape(attend_cache, *step.create_abstract_inputs()) is None


def test_smoothed_keys_and_a_sub_batch_of_a_sharded_batch_are_left_to_xla():
    queries, cache = STEPS["int8"].create_abstract_inputs()
    assert attend_cache(queries.replace(smoother=mock.sentinel.smoother), cache) is None
    inputs, mesh = Step().create_abstract_inputs(batch_indices=jnp.arange(6)), make_mesh({"data": 2})
    assert jax.eval_shape(lambda: attend_cache(*jax.tree.map(jnp.zeros_like, inputs), mesh)) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 32}, "a head_dim of 64 or 128, not 32"),
        ({"head_dim": 64, "dtype": "float16"}, "a model in bfloat16 or float32, not float16"),
    ],
)
def test_error_names_the_unmet_requirement(changes, message):
    with pytest.raises(JaxkvError, match=message):
        require_kernel("pallas", create_tiny_config(**changes))


@pytest.mark.parametrize("name", STEPS)
def test_kernel_lowers_for_a_tpu_and_takes_the_buffers_as_stored(name, monkeypatch):
    monkeypatch.delenv("JAXKV_EMULATE")
    queries, cache = STEPS[name].create_abstract_inputs()
    with jax.sharding.use_abstract_mesh(TPU):
        text = jax.jit(attend_cache).trace(queries, cache).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 1
    for buffer in cache.buffers.values():
        lines = re.findall(f".*tensor<{'x'.join(map(str, buffer.shape))}x[a-z].*", text)
        assert {x for line in lines for x in re.findall(r"stablehlo\.\w+", line)} == {"stablehlo.custom_call"}


@pytest.mark.slow
def test_kernel_passes_the_checker():
    workload = Workload.for_inference(
        create_tiny_config(head_dim=64, dtype="bfloat16"), LoadOptions(page_size=64)
    )
    assert KernelChecker(workload).check("pallas").passed


@pytest.mark.slow
def test_generation_on_a_mesh_matches_the_uncached_pass(monkeypatch):
    kernel = mock.Mock(wraps=tpu_decode.attend_filled_blocks)
    monkeypatch.setattr(tpu_decode, "attend_filled_blocks", kernel)
    config = create_tiny_config(num_kv_heads=1, head_dim=64, max_context=128, window=16, global_layers=[1])
    prompts = [create_random_tokens(14), [4]]
    lm = create_tiny_lm(config, attention="pallas", mesh={"data": 2, "model": 2})
    results = lm.generate(prompts, temperature=0, max_new_tokens=8)
    reference = create_tiny_lm(config, attention="xla")
    assert [x.tokens for x in results] == [generate_uncached(reference, x, 8) for x in prompts]
    assert {call.args[1]["keys"].shape for call in kernel.call_args_list} == {(1, 16, 64), (1, 128, 64)}
