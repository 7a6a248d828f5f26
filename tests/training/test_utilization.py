import types

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.checkpoints.weights import get_variable_shapes
from jaxkv.model import Decoder
from jaxkv.runtime.backend import Backend
from jaxkv.sizer.devices import get_peak_flops
from jaxkv.training import run
from jaxkv.training.job import prepare_job
from jaxkv.training.utilization import count_forward_flops, count_training_flops
from tests.helpers import create_tiny_config


def test_gpt2_flops_match_the_palm_formula():
    config = jaxkv.read_config("gpt2")
    expected = 6 * (124_439_808 - 1024 * 768) + 12 * 12 * 768 * 1024  # 6N + 12LHQT
    assert count_training_flops(config, 1024) == pytest.approx(expected, rel=1e-3)
    assert count_training_flops(config, 1024, teacher=config) == pytest.approx(expected * 4 / 3, rel=1e-3)


def test_forward_flops_match_xla_cost_analysis():
    config = create_tiny_config(
        hidden_size=512, num_kv_heads=1, mlp_size=768, vocab_size=2048, max_context=256
    )
    tokens = np.zeros((1, 256), np.int32)
    lowered = jax.jit(Decoder(config, Backend("gpu")).apply).lower(get_variable_shapes(config), tokens)
    assert 256 * count_forward_flops(config, 256) == pytest.approx(lowered.cost_analysis()["flops"], rel=0.01)


@pytest.mark.parametrize(
    ("device_kind", "dtype", "expected"),
    [
        ("Tesla T4", "float32", 8.1e12),
        ("Tesla T4", "bfloat16", None),
        ("NVIDIA L4", "bfloat16", 121e12),
        ("NVIDIA L40S", "bfloat16", None),
        ("NVIDIA A100-SXM4-40GB", "bfloat16", 312e12),
        ("NVIDIA A100 80GB PCIe", "float32", 19.5e12),
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989.4e12),
        ("NVIDIA H100 PCIe", "bfloat16", 756e12),
        ("NVIDIA H200", "float32", 66.9e12),
        ("TPU v4", "bfloat16", 275e12),
        ("TPU v5 lite", "bfloat16", 197e12),
        ("TPU v5 lite", "float32", None),
        ("TPU v5", "bfloat16", 459e12),
        ("TPU v6 lite", "bfloat16", 920e12),
        ("cpu", "float32", None),
    ],
)
def test_peak_flops_by_device_kind(device_kind, dtype, expected):
    assert get_peak_flops(device_kind, dtype) == pytest.approx(expected)


@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize(("device_kind", "suffix"), [("cpu", ""), ("Tesla T4", "  MFU 50.0%")])
def test_progress_line_reports_mfu_if_the_peak_is_known(
    config_file, text_file, tmp_path, monkeypatch, device_kind, suffix
):
    config = prepare_job(config_file, text_file).config
    step_seconds, notes = 8 * 16 * count_training_flops(config, 16) / (0.5 * 8.1e12), []
    clock = types.SimpleNamespace(perf_counter=iter([0, step_seconds]).__next__, monotonic=lambda: 0)
    monkeypatch.setattr(run, "time", clock)
    monkeypatch.setattr(run, "get_device_name", lambda count=1: device_kind)
    monkeypatch.setattr(run.ProgressBar, "update", lambda bar, step, note: notes.append(note))
    monkeypatch.setattr(run._TrainingLoop, "_save_checkpoint", lambda self: None)
    jaxkv.train(config_file, text_file, tmp_path / "run", stop_at=1)
    assert notes[0].endswith(f"tokens/s{suffix}")
