"""`attention="auto"` with fake kernels. Their durations come from a fake clock, so nothing is timed."""

import dataclasses
import json
import logging
import types

import numpy as np
import pytest

from jaxkv import attention, bench, kernels
from jaxkv.config.load_options import LoadOptions
from jaxkv.kernels import checking, registry, selection
from jaxkv.kernels.base import AttentionKernel
from jaxkv.kernels.workload import Case, Workload
from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm, generate_uncached

CONFIG = create_tiny_config(num_layers=1)


@dataclasses.dataclass(frozen=True)
class CorrectKernel(AttentionKernel):
    seconds = 0.5  # where XLA attention takes 1

    def attend_cache(self, queries, cache, backend):
        if queries.vectors.shape[3] > 1:
            return None
        return attention.attend_block(queries, cache.read_block(0, cache.slot_count, backend), backend)


class FastestKernel(CorrectKernel):
    seconds = 0.25


class SlowKernel(CorrectKernel):
    seconds = 1.5


class WrongKernel(FastestKernel):
    """Loses each sequence's last cached token."""

    def attend_cache(self, queries, cache, backend):
        return super().attend_cache(queries, cache.replace(lengths=cache.lengths - 1), backend)


class NanKernel(FastestKernel):
    def attend_cache(self, queries, cache, backend):
        return super().attend_cache(queries.replace(vectors=queries.vectors * np.nan), cache, backend)


class FailingKernel(FastestKernel):
    message = "no such instruction"

    def attend_cache(self, queries, cache, backend):
        raise RuntimeError(self.message)


class OutOfMemoryKernel(FailingKernel):
    message = "RESOURCE_EXHAUSTED"


@pytest.fixture
def register_kernels(monkeypatch, tmp_path):
    """Makes the given kernels the CPU's, with an empty cache directory."""
    clock, repeat_step = types.SimpleNamespace(now=0.0), checking._repeat_step

    def advance_clock(backend, inputs):
        clock.now += backend.kernels[0].seconds if backend.kernels else 1
        return repeat_step(backend, inputs)

    def register_classes(*classes):
        for kernel in classes:
            entry = registry.KernelEntry("cpu", f"{__name__}:{kernel.__name__}", is_decode=True)
            monkeypatch.setitem(registry.KERNELS, kernel.__name__, entry)

    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path))
    monkeypatch.setattr(checking, "TIMING_CASES", [Case(1, (9,), 16)])
    monkeypatch.setattr(checking, "_repeat_step", advance_clock)
    monkeypatch.setattr(checking, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return register_classes


def select_types(config=CONFIG, mesh=None):
    return [
        type(x) for x in selection.select_kernels("auto", Workload.for_inference(config, LoadOptions()), mesh)
    ]


@pytest.mark.slow
def test_auto_keeps_the_correct_and_faster_kernels_and_logs_the_others(register_kernels, caplog):
    register_kernels(WrongKernel, SlowKernel, CorrectKernel, NanKernel, FailingKernel, FastestKernel)
    with caplog.at_level(logging.DEBUG, "jaxkv"):
        lm, prompt = create_tiny_lm(CONFIG), create_random_tokens(5)
    assert [type(kernel) for kernel in lm.model.backend.kernels] == [FastestKernel, CorrectKernel]
    assert lm.generate(prompt, temperature=0, max_new_tokens=9).tokens == generate_uncached(lm, prompt, 9)
    for message in (
        "WrongKernel DIFFERS",
        "NanKernel DIFFERS",
        "no such instruction",
        "SlowKernel takes 1.50",
    ):
        assert message in caplog.text
    caplog.clear()
    assert select_types() == [FastestKernel, CorrectKernel]
    assert "no such instruction" in caplog.text  # a stored failure is logged again
    assert not create_tiny_lm(CONFIG, attention="xla").model.backend.kernels


def test_the_verdict_is_stored_for_each_head_shape_and_replaced_if_damaged(
    register_kernels, monkeypatch, tmp_path
):
    register_kernels(CorrectKernel)
    assert select_types() == [CorrectKernel]
    (path,) = tmp_path.glob("kernels/*.json")
    assert json.loads(path.read_text())["relative_times"] == {"CorrectKernel": 0.5}
    monkeypatch.setattr(CorrectKernel, "seconds", 2)
    assert select_types(CONFIG.replace(num_layers=3, vocab_size=9)) == [CorrectKernel]
    assert select_types(CONFIG.replace(num_kv_heads=1)) == []
    path.write_text('{"format_version": 1, "relative_times": [')
    assert select_types() == []


def test_running_out_of_memory_is_not_stored(register_kernels, tmp_path):
    register_kernels(OutOfMemoryKernel)
    assert select_types() == []
    assert not list(tmp_path.glob("kernels/*"))


def test_a_kernel_that_another_host_leaves_out_is_left_out_on_all(register_kernels, monkeypatch):
    register_kernels(CorrectKernel, FastestKernel)
    monkeypatch.setattr(
        selection.multihost_utils, "process_allgather", lambda x: np.stack([x, [0.6, np.inf]])
    )
    assert select_types(mesh=types.SimpleNamespace(is_multi_process=True)) == [CorrectKernel]


def test_the_public_check_tells_a_correct_kernel_from_a_wrong_one(register_kernels):
    register_kernels(CorrectKernel, WrongKernel)
    lm = create_tiny_lm(CONFIG, attention="xla")
    results = {name: kernels.check(lm, name) for name in kernels.available(lm.model.backend, lm.config)}
    assert "agrees with XLA attention" in str(results["CorrectKernel"])
    assert not results["WrongKernel"].passed


@pytest.mark.slow
def test_bench_reports_a_failing_kernel_and_times_the_others(register_kernels, monkeypatch, caplog):
    register_kernels(FailingKernel, CorrectKernel)
    # `load` accepts only the built-in kernels' names.
    for name, kernel in (("pallas", "FailingKernel"), ("splash", "CorrectKernel")):
        monkeypatch.setitem(registry.KERNELS, name, registry.KERNELS[kernel])
        monkeypatch.delitem(registry.KERNELS, kernel)
    monkeypatch.setattr("jaxkv.benchmarking.api.measure_memory_bandwidth", lambda: 10**9)
    measurements = bench(CONFIG, context=[8], steps=1)
    assert [x.attention for x in measurements] == ["auto", "xla", "splash"]
    assert "pallas attention kernel failed" in caplog.text
