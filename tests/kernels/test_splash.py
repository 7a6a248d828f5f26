"""The splash attention kernel, interpreted on the CPU and lowered for a TPU v5e."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jaxkv.attention import attend
from jaxkv.config.load_options import LoadOptions
from jaxkv.errors import JaxkvError
from jaxkv.kernels import splash
from jaxkv.kernels.checking import KernelChecker
from jaxkv.kernels.registry import require_kernel
from jaxkv.kernels.workload import Case, Workload
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.sharding import make_mesh
from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm, generate_uncached

TPU = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
KERNEL = splash.SplashKernel()
XLA, SPLASH = Backend("tpu"), Backend("tpu", kernels=(KERNEL,))


@pytest.fixture(autouse=True)
def emulate_tpu(monkeypatch):
    monkeypatch.setenv("JAXKV_EMULATE", "tpu")


def create_workload(kv_dtype=None, page_size=None, **changes):
    options = LoadOptions(kv_dtype=kv_dtype, page_size=page_size)
    return Workload.for_inference(create_tiny_config(**{"head_dim": 64} | changes), options)


def create_abstract_inputs(case, **changes):
    return jax.eval_shape(lambda: create_workload(**changes).create_inputs(case, XLA))


def assert_matches_numpy(state, queries, block, is_visible):
    """`is_visible` is [batch, n, slots]."""
    q, k, v = (np.asarray(x, float) for x in (queries.vectors, block.keys.data, block.values.data))
    scores = q @ k[:, :, None].mT
    scores = queries.softcap * np.tanh(scores / queries.softcap) if queries.softcap else scores
    weights = np.exp(scores) * is_visible[:, None, None]
    sums, tolerance = weights.sum(-1, keepdims=True), 1e-5 if queries.vectors.dtype == np.float32 else 0.02
    max_score, denominator, accumulator = jax.device_get(state)
    np.testing.assert_allclose(np.exp(max_score) * denominator, sums, rtol=1e-4)
    has_keys = sums[..., 0] > 0
    expected = (weights @ v[:, :, None])[has_keys] / sums[has_keys]
    np.testing.assert_allclose((accumulator / denominator)[has_keys], expected, atol=tolerance)
    assert np.isfinite(max_score).all() and np.isfinite(accumulator).all()


def compute_gradients(backend, queries, new_kv):
    def compute_loss(vectors, keys, values):
        block = new_kv._replace(keys=keys, values=values)
        return jnp.sin(attend(queries.replace(vectors=vectors), block, None, backend).normalize()).sum()

    return jax.tree.leaves(jax.grad(compute_loss, (0, 1, 2))(queries.vectors, new_kv.keys, new_kv.values))


@pytest.mark.parametrize(
    ("window", "changes"),
    [(None, {"dtype": "bfloat16"}), (100, {"num_kv_heads": 1, "attention_softcap": 2.0})],
    ids=["gqa", "mqa_window_softcap"],
)
def test_causal_attention_matches_numpy(window, changes):
    queries, new_kv, _ = create_workload(**changes).create_inputs(Case(384, (0, 5), 0, window), XLA)
    distance = np.arange(384)[:, None] - np.arange(384)
    is_visible = (distance >= 0) & (distance < (window or 384))
    assert_matches_numpy(KERNEL.attend_causal(queries, new_kv, XLA, False), queries, new_kv, is_visible[None])


def test_cache_attention_matches_numpy_and_ignores_unfilled_slots():
    lengths = np.int32([0, 3, 130, 384])
    queries, _, cache = create_workload(attention_softcap=4.0).create_inputs(Case(128, (384,) * 4, 384), XLA)
    block, is_filled = cache.read_block(0, 384, XLA), np.arange(384) < lengths[:, None, None]
    state = KERNEL.attend_cache(queries, cache.replace(lengths=lengths), XLA)
    assert_matches_numpy(state, queries, block, is_filled)


@pytest.mark.slow
def test_gradients_on_a_mesh_match_xla_attention():
    queries, new_kv, _ = create_workload(attention_softcap=4.0).create_inputs(Case(384, (0, 0), 0, 100), XLA)
    backend = Backend("tpu", make_mesh({"data": 2, "model": 2}), (KERNEL,))
    compute = jax.jit(compute_gradients, static_argnums=0)
    assert "pallas_call" in str(compute.trace(backend, queries, new_kv).jaxpr)
    for actual, expected in zip(
        compute(backend, queries, new_kv), compute(XLA, queries, new_kv), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "mesh", "expected"),
    [
        (Case(128, (0, 0), 256), None, [True, True]),
        (Case(1, (0, 0), 256), None, [False, False]),
        (Case(192, (0, 0), 256), None, [False, False]),
        (Case(128, (0, 0), 200), None, [True, False]),
        (Case(128, (0, 0), 256, window=128), None, [True, False]),
        (Case(128, (0, 0), 256), {"model": 4}, [False, False]),
    ],
)
def test_unsupported_steps_are_left_to_xla(case, mesh, expected):
    backend = Backend("tpu", mesh and make_mesh(mesh))

    def call_kernel(queries, new_kv, cache):
        return KERNEL.attend_causal(queries, new_kv, backend, False), KERNEL.attend_cache(
            queries, cache, backend
        )

    assert [x is not None for x in jax.eval_shape(call_kernel, *create_abstract_inputs(case))] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"head_dim": 32}, "64, 128 or 256, not 32"), ({"head_dim": 64, "dtype": "float16"}, "not float16")],
)
def test_error_names_the_unmet_requirement(changes, message):
    with pytest.raises(JaxkvError, match=message):
        require_kernel("splash", create_tiny_config(**changes))


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, "bfloat16"), (256, "float32")])
def test_prefill_and_gradients_lower_for_a_tpu(head_dim, dtype, monkeypatch):
    monkeypatch.delenv("JAXKV_EMULATE")
    queries, new_kv, cache = create_abstract_inputs(Case(1024, (0, 0), 2048), head_dim=head_dim, dtype=dtype)
    with jax.sharding.use_abstract_mesh(TPU):
        prefill = jax.jit(attend, static_argnums=3).trace(queries, new_kv, cache, SPLASH)
        gradients = jax.jit(compute_gradients, static_argnums=0).trace(
            SPLASH, queries.replace(window=300), new_kv
        )
        for traced, kernel_count in ((prefill, 2), (gradients, 3)):
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert text.count("@tpu_custom_call") == kernel_count
            matmuls = re.findall(r"dot_general\[(.*?)\]\s", str(traced.jaxpr), re.DOTALL)
            assert {"HIGHEST" in parameters for parameters in matmuls} == {dtype == "float32"}


@pytest.mark.slow
def test_kernel_passes_the_checker_with_quantized_pages():
    assert KernelChecker(create_workload("int8", 64, dtype="bfloat16")).check("splash").passed


@pytest.mark.slow
def test_chunked_prefill_on_a_mesh_matches_the_uncached_pass(monkeypatch):
    monkeypatch.setattr(splash, "_attend_cache", kernel := mock.Mock(wraps=splash._attend_cache))
    monkeypatch.setattr(Backend, "prefill_shape", (128, 256))
    config, prompts = (
        create_tiny_config(head_dim=64, max_context=256),
        [create_random_tokens(240), create_random_tokens(130, 1)],
    )
    lm = create_tiny_lm(config, attention="splash", mesh={"data": 2, "model": 2})
    results = lm.generate(prompts, temperature=0, max_new_tokens=4)
    reference = create_tiny_lm(config, attention="xla")
    assert [x.tokens for x in results] == [generate_uncached(reference, x, 4) for x in prompts]
    assert kernel.call_args.args[0].shape == (1, 1, 2, 128, 64)  # one device's queries
