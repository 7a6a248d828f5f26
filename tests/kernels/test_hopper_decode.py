"""The Hopper decode kernel, interpreted on the CPU."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv.config.load_options import LoadOptions
from jaxkv.kernels import hopper_decode
from jaxkv.kernels.checking import KernelChecker
from jaxkv.kernels.workload import Case, Workload
from tests.helpers import create_tiny_config

needs_recent_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the interpreter cannot multiply from registers"
)


@pytest.fixture(autouse=True)
def emulate_gpu(monkeypatch):
    monkeypatch.setenv("JAXKV_EMULATE", "gpu")


@pytest.mark.parametrize(
    ("query_count", "page_size", "kv_dtype", "softcap", "thread_blocks"),
    [(3, None, "bfloat16", None, 4), pytest.param(9, 32, "int8", 2.0, 8, marks=needs_recent_interpreter)],
)
def test_it_equals_numpy_and_reads_no_unfilled_block(
    monkeypatch, query_count, page_size, kv_dtype, softcap, thread_blocks
):
    monkeypatch.setattr(hopper_decode, "_TARGET_THREAD_BLOCKS", thread_blocks)  # one split or two
    generator, lengths, slot_count = np.random.default_rng(0), np.int32([0, 1, 129, 640]), 640
    queries = generator.normal(0, 0.25, (4, 1, query_count, 64)).astype(jnp.bfloat16)
    kv, scales = generator.normal(size=(2, 4, 1, slot_count, 64)), np.ones((2, 4, 1, slot_count), np.float32)
    if kv_dtype == "int8":
        kv, scales = kv * 20, generator.uniform(0.02, 0.08, scales.shape).astype(np.float32)
    kv = kv.astype(jnp.dtype(kv_dtype))
    for index, length in enumerate(lengths):
        (scales if kv_dtype == "int8" else kv)[:, index, :, length + -length % 128 :] = np.nan
    stored, table = kv, None
    if page_size:
        order = generator.permutation(4 * slot_count // page_size)
        stored, table = (
            kv.reshape(2, -1, 1, page_size, 64)[:, order],
            np.int32(order.argsort()).reshape(4, -1),
        )
    inputs = hopper_decode.KernelInputs(
        queries, *stored, *(scales if kv_dtype == "int8" else [None] * 2), None, lengths, table
    )

    max_score, denominator, accumulator = jax.device_get(
        hopper_decode.attend_filled_blocks(inputs, slot_count, softcap)
    )

    assert not denominator[0].any() and not accumulator[0].any() and np.isfinite(max_score[0]).all()
    for index, length in list(enumerate(lengths))[1:]:
        keys, values = (kv.astype(float) * scales[..., None])[:, index, :, :length]
        scores = queries[index].astype(float) @ keys.mT
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        sums = weights.sum(-1, keepdims=True)
        np.testing.assert_allclose(max_score[index] + np.log(denominator[index]), np.log(sums), atol=1e-5)
        np.testing.assert_allclose(
            accumulator[index] / denominator[index], weights / sums @ values, atol=0.01
        )


@pytest.mark.slow
@needs_recent_interpreter
def test_rings_draft_steps_and_smoothing_agree_with_xla_attention(monkeypatch):
    cases = [Case(1, (3, 200), 256, 128), Case(3, (3, 200), 256, 128, True), Case(1, (200,), 256, None, True)]
    monkeypatch.setattr(Workload, "list_check_cases", lambda _: cases)
    monkeypatch.setattr(
        hopper_decode, "attend_filled_blocks", kernel := mock.Mock(wraps=hopper_decode.attend_filled_blocks)
    )
    workload = Workload.for_inference(
        create_tiny_config(head_dim=64, dtype="float16"), LoadOptions(kv_dtype="fp8/int8", page_size=16)
    )
    assert KernelChecker(workload).check("mosaic").passed
    assert [call.args[0].bias is not None for call in kernel.call_args_list[::2]] == [False, True, True]
