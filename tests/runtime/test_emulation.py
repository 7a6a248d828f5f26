"""Generation with the GPU's and the TPU's layouts, writes and XLA attention, run on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from jaxkv import JaxkvError
from jaxkv.cache_reading import CacheReader
from tests.helpers import (
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
    run_engine,
)

CONFIG = create_tiny_config(window=8, global_layers=[1], max_context=256)
# Two prompts share 100 tokens, and with two sequences at a time the last prompts reuse slots and pages.
PROMPTS = [
    create_random_tokens(150),
    [*create_random_tokens(100), *create_random_tokens(43, 2)],
    [5],
    create_random_tokens(20, 1),
]
NEW_TOKEN_COUNTS = [14, 5, 9, 12]


def generate_tokens(lm, **settings):
    requests = [{"prompt": x, "max_new_tokens": n} for x, n in zip(PROMPTS, NEW_TOKEN_COUNTS, strict=True)]
    return [completion.tokens for completion in lm.generate(requests, temperature=0, **settings)]


def decode_uncached(config):
    return [
        generate_uncached(create_tiny_lm(config), x, n)
        for x, n in zip(PROMPTS, NEW_TOKEN_COUNTS, strict=True)
    ]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"mesh": {"data": 2, "model": 4}}, marks=pytest.mark.slow)],
    ids=["one device", "mesh"],
)
def test_continuous_batching_equals_the_uncached_model(monkeypatch, platform, options):
    expected = decode_uncached(CONFIG)
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    assert generate_tokens(create_tiny_lm(CONFIG, max_batch=2, **options)) == expected


@pytest.mark.parametrize(("platform", "page_count"), [("gpu", 60), ("tpu", 60), ("gpu", 1000)])
def test_shared_pages_equal_the_uncached_model(monkeypatch, platform, page_count):
    config, starts = CONFIG.replace(window=None, global_layers=()), set()
    expected, add_pages = decode_uncached(config), CacheReader._add_pages
    monkeypatch.setattr(CacheReader, "_add_pages", lambda *a: starts.add(a[2]) or add_pages(*a))
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    assert generate_tokens(create_tiny_lm(config, max_batch=2, page_size=8, pages=page_count)) == expected
    # A pool that is mostly unused is gathered instead.
    assert starts == ({0, 128} if page_count == 60 else set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "kv_dtype", "page_size"),
    [("gpu", "int8/fp8", None), ("gpu", "int4", 4), ("tpu", "int4/fp8", None), ("tpu", "float16/int8", 4)],
)
def test_quantized_caches_give_the_tokens_of_the_cpu_path(monkeypatch, platform, kv_dtype, page_size):
    config = CONFIG.replace(head_dim=32)
    expected = generate_tokens(create_tiny_lm(config, kv_dtype=kv_dtype, max_batch=2))
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    assert (
        generate_tokens(create_tiny_lm(config, kv_dtype=kv_dtype, max_batch=2, page_size=page_size))
        == expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "page_size"), [("gpu", 4), ("tpu", None)])
def test_speculative_decoding_equals_the_uncached_model(monkeypatch, platform, page_size):
    expected = decode_uncached(CONFIG)
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    lm = create_tiny_lm(CONFIG, max_batch=2, page_size=page_size)
    assert generate_tokens(lm, draft="lookup") == expected
    assert generate_tokens(lm, draft=create_tiny_lm(CONFIG, seed=1)) == expected


def test_an_idle_sequence_keeps_its_cached_prefix(monkeypatch):
    """The decode step writes before it attends, and must not write for a sequence that has finished."""
    config, prompt = create_tiny_config(), create_random_tokens(20)
    expected = generate_uncached(create_tiny_lm(config), [*prompt, 3], 4)
    monkeypatch.setenv("JAXKV_EMULATE", "gpu")
    lm = create_tiny_lm(config, max_batch=2)
    engine = lm.engine()
    engine.add_request(prompt, temperature=0, max_new_tokens=1)
    engine.add_request([7], temperature=0, max_new_tokens=9)
    run_engine(engine)
    request_id = engine.add_request([*prompt, 3], temperature=0, max_new_tokens=4)
    assert run_engine(engine)[request_id].tokens == expected
    assert engine.stats.reused_tokens == 20


def test_an_unknown_platform_is_rejected(monkeypatch):
    monkeypatch.setenv("JAXKV_EMULATE", "cuda")
    with pytest.raises(JaxkvError, match="JAXKV_EMULATE"):
        create_tiny_lm()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_sample_script_trains_in_bfloat16_and_samples(monkeypatch, tmp_path, platform):
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path))
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    script = Path(__file__).parents[2] / "scripts" / "sample.py"
    command = [
        sys.executable,
        script,
        "--steps",
        "10",
        "--prompt",
        "The ",
        "--max-new-tokens",
        "20",
        "--json",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(json.loads(result.stdout)["tokens"]) == 20
    assert "bfloat16" in result.stderr and f"emulating a {platform.upper()}" in result.stderr
    assert "left out" not in result.stderr
