"""The calls to cuDNN, with JAX's XLA implementation of the same function standing in for it."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

from jaxkv import Decoder, allocate, cache_layout, kernels
from jaxkv.decode import step
from jaxkv.kernels import cudnn
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.sharding import make_mesh
from tests.helpers import (
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
)

# In float32, which cuDNN itself would reject, so that rounding can hide no mistake.
CONFIG = create_tiny_config(num_heads=6, head_dim=8, window=8, global_layers=[1])
TOKENS = np.int32([create_random_tokens(48, seed) for seed in range(2)])
KERNELS = cudnn.CudnnDecodeKernel(), cudnn.CudnnKernel()


@pytest.fixture
def call(monkeypatch):
    monkeypatch.setenv("JAXKV_EMULATE", "gpu")
    monkeypatch.setattr(cudnn, "_call_cudnn", mock.Mock(wraps=cudnn._call_cudnn))
    return cudnn._call_cudnn


def test_training_has_the_loss_and_gradients_of_xla_attention(call):
    def compute_loss_and_gradients(selected):
        model = Decoder(CONFIG, Backend("gpu", kernels=selected))
        loss = jax.value_and_grad(lambda v: jax.nn.log_softmax(model.apply(v, TOKENS[:, 1:]))[..., 0].mean())
        return jax.tree.leaves(jax.jit(loss)(create_random_variables(CONFIG)))

    for fused, plain in zip(compute_loss_and_gradients(KERNELS), compute_loss_and_gradients(()), strict=True):
        np.testing.assert_allclose(fused, plain, atol=1e-5)
    assert call.call_count == CONFIG.num_layers


@pytest.mark.parametrize(
    ("page_size", "mesh", "n", "call_count"),
    [(None, {"data": 2, "model": 2}, 16, 3), (12, None, 16, 3), (None, None, 3, 1)],
)
def test_chunked_steps_equal_one_uncached_pass(call, page_size, mesh, n, call_count):
    model = Decoder(CONFIG, Backend("gpu", mesh and make_mesh(mesh), KERNELS))
    variables, program = create_random_variables(CONFIG), jax.jit(step, static_argnums=0)
    layout = dataclasses.replace(cache_layout(CONFIG, 2, 64), page_size=page_size, pages=12)
    cache = allocate(layout).replace(
        max_kv_length=32, page_table=page_size and np.arange(12)[::-1].reshape(2, 6)
    )
    expected = [compute_uncached_logits(CONFIG, variables, sequence) for sequence in TOKENS]
    for counts in np.int32([[16, 5], [16, 0], [3, 16]]).clip(max=n):
        chunks = [slice(start, start + n) for start in cache.lengths.tolist()]
        tokens = np.stack([sequence[chunk] for sequence, chunk in zip(TOKENS, chunks, strict=True)])
        logits, cache = jax.device_get(program(model, variables, cache, tokens, counts))
        for index, chunk in enumerate(chunks):
            np.testing.assert_allclose(logits[index], expected[index][chunk], atol=1e-4)
    assert call.call_count == call_count


@pytest.mark.slow
def test_the_check_passes_with_a_smoothed_quantized_cache(call):
    result = kernels.check(
        create_tiny_lm(create_tiny_config(dtype="bfloat16"), kv_dtype="int8", attention="xla"), "cudnn"
    )
    assert result.passed and result.error > 0
