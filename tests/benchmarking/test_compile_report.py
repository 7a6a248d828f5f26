"""Guards what the real XLA:GPU compiler makes of two layers of Llama 3.2 1B, and of MLA."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.benchmarking.compile_report import OfflineCompiler, count_step_operations, get_temporary_bytes
from jaxkv.config.sources import resolve_source
from jaxkv.kernels import hopper_decode
from jaxkv.runtime.gpu_targets import create_compile_only_devices

CONFIG = jaxkv.read_config("llama-3.2-1b").replace(num_layers=2)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("options", "changes", "max_launches"),
    [
        ({}, {}, 43),
        ({"kv_dtype": "float16"}, {"dtype": "float16"}, 43),
        ({"kv_dtype": "int8"}, {}, 52),
        ({"kv_dtype": "fp8"}, {}, 75),
        ({"kv_dtype": "int4"}, {}, 95),
        ({"page_size": 64}, {}, 65),
        ({"page_size": 64, "kv_dtype": "int8"}, {}, 75),
        ({"page_size": 64, "kv_dtype": "fp8"}, {}, 100),
        ({"page_size": 64, "kv_dtype": "int4"}, {}, 120),
        ({}, {"window": 4000}, 45),
        ({"kv_dtype": "int8"}, {"window": 4000}, 55),
        ({"kv_dtype": "fp8"}, {"window": 4000}, 80),
        ({"kv_dtype": "int4"}, {"window": 4000}, 100),
    ],
    ids=str,
)
def test_a_greedy_step_reads_and_writes_the_cache_in_place(options, changes, max_launches):
    compiled = OfflineCompiler(CONFIG.replace(**changes), "h100", **options).compile_decode(32, 4096)
    operations = count_step_operations(compiled.as_text())
    assert 20 < operations.total() <= max_launches
    assert not operations["while"] and not operations["conditional"]
    # One layer's keys take 134 MB in 16 bits. Smoothing a ring takes a second array of scores.
    assert get_temporary_bytes(compiled) <= 100e6 + 17e6 * ("window" in changes)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("rope_head_dim", "expands_kv"), [(64, False), (None, True)])
def test_an_mla_step_holds_expanded_keys_only_without_a_rotary_key(rope_head_dim, expands_kv):
    """Two layers with DeepSeek-V2-Lite's attention. The second case shows that expansion is detected."""
    shape = {"head_dim": 128, "kv_lora_rank": 512, "rope_head_dim": rope_head_dim, "max_context": 4096}
    config = jaxkv.ModelConfig(2, 2048, 16, dtype="bfloat16", **shape)
    compiled = OfflineCompiler(config, "h100").compile_decode(32, 4096)
    operations = count_step_operations(compiled.as_text())
    assert 20 < operations.total() <= 55 and not operations["while"]
    # One layer's expanded keys take 537 MB, as do its values. A copy of its latents takes 151 MB.
    temporary_bytes = get_temporary_bytes(compiled)
    assert temporary_bytes >= 32 * 4096 * 16 * 128 * 2 if expands_kv else temporary_bytes <= 30e6


@pytest.mark.gpu_compiler
def test_the_command_reports_on_a_machine_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    preset = (resolve_source("llama-3.2-1b").path).read_text().replace("num_layers = 16", "num_layers = 2")
    (path := tmp_path / "model.toml").write_text(preset)
    arguments = ["--model", path, "--compile-for", "h100", "--batch", "1", "8", "--context", "4096", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "jaxkv", "bench", *arguments], text=True)
    single, batched = map(json.loads, output.splitlines())
    assert single["launches_per_step"] <= 40
    assert batched["cache_bytes"] == jaxkv.cache_size(CONFIG, context=4096, batch=8).allocated_bytes
    assert batched["prefill_temporary_bytes"] <= 700e6  # all of one layer's scores would take 5 GB


@pytest.mark.gpu_compiler
def test_a_t4_gets_float16_and_a_mesh_divides_the_cache():
    report = OfflineCompiler(CONFIG, "t4", mesh="data=2,model=2", weights="int8").report(2, 64)
    assert (report.dtype, report.cache_bytes) == ("float16", 2 * 2 * 4 * 64 * 64 * 2 + 4)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("head_dim", "query_count", "kv_dtype"), [(64, 4, "int8"), (128, 32, "bfloat16")])
def test_the_hopper_kernel_compiles(head_dim, query_count, kv_dtype):
    sharding = jax.NamedSharding(
        jax.sharding.Mesh(np.array(create_compile_only_devices("h100")), "x"), jax.P()
    )

    def describe(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    pool, scales = (
        describe(kv_dtype, 64, 2, 16, head_dim),
        describe("float32", 2, 2, 512) if kv_dtype == "int8" else None,
    )
    queries, bias = (
        describe("bfloat16", 2, 2, query_count, head_dim),
        describe("float32", 2, 2, 512, query_count),
    )
    inputs = hopper_decode.KernelInputs(
        queries, pool, pool, scales, scales, bias, describe("int32", 2), describe("int32", 2, 32)
    )
    assert "mosaic_gpu" in hopper_decode.attend_filled_blocks.lower(inputs, 512, 30.0).compile().as_text()


def test_operations_are_counted_in_the_loop_and_its_callees_but_not_inside_fusions():
    text = """
%fused (p: f32[]) -> f32[] {
  %inner = f32[] add(%p, %p)
}
%branch (p: f32[]) -> f32[] {
  ROOT %c = f32[] copy(%p)
}
%body (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %f = (f32[], /*index=1*/f32[]) fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = f32[] conditional(%f), branch_computations={%branch}
}
%condition (p: f32[]) -> pred[] {
  ROOT %g = pred[] custom-call(%p)
}
ENTRY %main (p: f32[]) -> f32[] {
  %outside = f32[] copy(%p)
  ROOT %w = f32[] while(%outside), condition=%condition, body=%body
}
"""
    assert count_step_operations(text) == {"fusion": 1, "conditional": 1, "copy": 1, "custom-call": 1}


def test_a_missing_plugin_is_explained(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(jaxkv.JaxkvError, match=r"jax\[cuda13\]"):
        OfflineCompiler(CONFIG, "l4")
