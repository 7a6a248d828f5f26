"""Prefill and decoding, lowered for TPU and CUDA. That checks JAX's rules, but runs no compiler."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh

from jaxkv import Decoder, allocate, cache_layout
from jaxkv.checkpoints.device_weights import place_variables
from jaxkv.config.load_options import LoadOptions
from jaxkv.decode import decode, prefill, step
from jaxkv.engine.host_state import create_idle_state
from jaxkv.engine.speculative import SpeculativePair, decode_with_draft, decode_with_lookup
from jaxkv.kernels.registry import load_kernel
from jaxkv.ops.kv_smoothing import HeadStatistics
from jaxkv.runtime.backend import Backend
from tests.helpers import create_random_variables, create_tiny_config

CONFIG = create_tiny_config(num_layers=1, head_dim=64, max_context=2048, dtype="bfloat16")
BATCH_SIZE, MAX_KV_LENGTH = 2, 1024
TPU = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
CASES = {
    "plain": {},
    "ring": {"config": CONFIG.replace(window=128, dtype="float32")},
    "paged": {"page_size": 128, "pages": 16},
    "quantized": {"key_dtype": "fp8", "value_dtype": "int4", "weights": "int8"},
}


def create_arguments(platform, config=CONFIG, kernel=None, weights=None, **layout_changes):
    """A model, its variables and a cache, as the model runner would pass them on this platform."""
    backend = Backend(platform, kernels=(load_kernel(kernel),) if kernel else ())
    layout = dataclasses.replace(cache_layout(config, BATCH_SIZE, config.max_context), **layout_changes)
    variables = place_variables(config, LoadOptions(weights=weights), None, create_random_variables(config))
    if layout.is_quantized:
        statistics = HeadStatistics(*np.ones((3, config.num_kv_heads, config.head_dim), np.float32))
        variables["smoothing"] = {"layer_0": {"statistics": statistics}}
    cache = jax.eval_shape(lambda: allocate(layout, backend))
    cache = cache.replace(max_kv_length=backend.bound_kv_length(MAX_KV_LENGTH, layout.context))
    return Decoder(config, backend), variables, cache


def trace_function(function, model, variables, cache):
    if function in (prefill, step):
        rest = (
            np.zeros((BATCH_SIZE, 128 if function is prefill else 1), np.int32),
            np.zeros(BATCH_SIZE, np.int32),
        )
    else:
        rest = create_idle_state(cache.layout), np.int32(8), np.int32(1)
    return jax.jit(function, static_argnums=0, donate_argnums=2).trace(model, variables, cache, *rest)


def iterate_equations(jaxpr, scope=""):
    """Every equation, however nested, with the names of the modules that it lies in."""
    for equation in jaxpr.eqns:
        inside = f"{scope}/{equation.source_info.name_stack}"
        yield equation, inside
        if equation.primitive.name != "pallas_call":  # a kernel's own branches never involve the host
            for inner in jaxprs_in_params(equation.params):
                yield from iterate_equations(inner, inside)


def find_branches_in_layers(traced):
    """A loop of a fixed length is a `scan`, so these are the loops and branches that depend on data."""
    return [
        equation
        for equation, scope in iterate_equations(traced.jaxpr.jaxpr)
        if equation.primitive.name in ("while", "cond") and "layer_" in scope
    ]


def lower_and_check(function, model, variables, cache):
    """The program's text, once it has been checked for what an accelerator would do slowly or wrongly."""
    on_tpu = model.backend.platform == "tpu"
    with jax.sharding.use_abstract_mesh(TPU if on_tpu else AbstractMesh((), ())):
        traced = trace_function(function, model, variables, cache)
        text = traced.lower(lowering_platforms=("tpu" if on_tpu else "cuda",)).as_text()
    assert not find_branches_in_layers(traced)
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed|sort)\b", text)
    assert text.count("tf.aliasing_output") >= len(jax.tree.leaves(cache.layers))
    matmuls = re.findall(r"stablehlo\.dot_general.*", text)
    in_float32 = [matmul for matmul in matmuls if re.search(r": \(tensor<\w*f32>", matmul)]
    assert matmuls and (in_float32 == matmuls or model.config.dtype != "float32")
    assert all("[HIGHEST, HIGHEST]" in matmul for matmul in in_float32)
    return text


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.parametrize("case", CASES)
def test_prefill_and_decoding_lower(platform, case):
    parts = create_arguments(platform, **CASES[case])
    lower_and_check(prefill, *parts)
    lower_and_check(decode, *parts)


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_speculative_decoding_lowers(platform):
    model, variables, cache = create_arguments(platform)
    lower_and_check(decode_with_lookup, model, variables, cache)
    layout = dataclasses.replace(cache.layout, layers=cache.layout.layers * 2)
    shared = cache.replace(layers=cache.layers * 2, layout=layout)
    lower_and_check(decode_with_draft, SpeculativePair(model, model), (variables, variables), shared)


def test_the_search_for_inner_loops_finds_the_cpus():
    assert find_branches_in_layers(trace_function(prefill, *create_arguments("cpu")))


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.parametrize("case", CASES)
def test_a_greedy_step_and_a_users_own_step_have_no_control_flow(platform, case):
    model, variables, cache = create_arguments(platform, **CASES[case])
    for function, view, expected in (
        (decode, cache, ["while"]),
        (step, cache.replace(max_kv_length=None), []),
    ):
        names = (
            x.primitive.name
            for x, _ in iterate_equations(trace_function(function, model, variables, view).jaxpr.jaxpr)
        )
        assert [name for name in names if name in ("while", "cond", "scan")] == expected


@pytest.mark.parametrize("case", ["plain", "paged"])
def test_a_tpu_pins_the_layout_of_each_buffer_around_its_write_and_its_read(case):
    model, variables, cache = create_arguments("tpu", **CASES[case])
    shape, traced = cache.layers[0]["keys"].shape, trace_function(decode, model, variables, cache)
    on_buffers = [
        x.primitive.name
        for x, _ in iterate_equations(traced.jaxpr.jaxpr)
        if x.outvars and x.outvars[0].aval.shape == shape
    ]
    pins = ["layout_constraint"] * 2
    assert [x for x in on_buffers if x in ("layout_constraint", "scatter")] == [
        *pins,
        "scatter",
        "scatter",
        *pins,
        *pins,
    ]


def test_the_tpu_kernel_lowers_and_reads_the_buffers_in_place():
    (call,) = re.findall(
        r"custom_call @tpu_custom_call.*", lower_and_check(decode, *create_arguments("tpu", kernel="pallas"))
    )
    assert call.count("tensor<2x2048x128xbf16>") == 2


def test_cudnn_lowers_for_prefill_and_for_gradients(monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    # Prefill needs no last layer's attention, and a windowed layer's cache is left to XLA.
    model, variables, cache = create_arguments(
        "gpu", CONFIG.replace(num_layers=3, window=32, global_layers=[0]), "cudnn"
    )
    assert lower_and_check(prefill, model, variables, cache).count("__cudnn$fmha") == 3
    assert "__cudnn$fmha" in lower_and_check(decode, *create_arguments("gpu", kernel="cudnn_decode"))

    gradient = jax.jit(
        jax.grad(lambda v: model.apply(v, np.zeros((BATCH_SIZE, 33), np.int32)).sum())
    )  # an odd length
    text = gradient.trace(variables).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"__cudnn\$fmha\w*Backward", text)
