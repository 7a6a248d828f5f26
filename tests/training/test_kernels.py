"""Training with an emulated GPU's attention kernel."""

import re

import numpy as np
import pytest

from jaxkv.kernels import cudnn
from jaxkv.training import trainer
from jaxkv.training.job import prepare_job
from jaxkv.training.sharding import TrainingSharding
from tests.helpers import create_tiny_config, create_tiny_lm

pytestmark = pytest.mark.slow

CONFIG = create_tiny_config(num_layers=1, num_heads=4, num_kv_heads=2, head_dim=8, max_context=32)
TOKENS = np.random.default_rng(0).integers(61, size=4000)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The shape of the queries, [batch, n, heads, head_dim], in each trace of the kernel."""
    calls, call_cudnn = [], cudnn._call_cudnn

    def record_call(q, *arguments, **options):
        calls.append(q.shape)
        return call_cudnn(q, *arguments, **options)

    monkeypatch.setenv("JAXKV_EMULATE", "gpu")
    monkeypatch.setattr(cudnn, "_call_cudnn", record_call)
    return calls


def create_trainer(config, mesh=None, **options):
    return trainer.Trainer(
        prepare_job(config, TOKENS, batch=8, optimizer="adamw", **options), TrainingSharding.create(mesh)
    )


def test_each_device_runs_the_kernel_on_its_own_sequences(kernel_calls):
    config, metrics = CONFIG.replace(dtype="bfloat16"), []
    for mesh, attention in [(None, "xla"), ({"data": 2, "model": 2}, "cudnn")]:
        instance = create_trainer(config, mesh, attention=attention)
        instance.initialize()
        record = instance.run_steps(1)[0]
        metrics.append([record["loss"], record["gradient_norm"], instance.validate(8)])
    # No device gathers the activations of all 256 tokens.
    assert not re.search(r"\[[\d,]*\b256\b[\d,]*\]\S* all-gather", instance._compiled_steps.as_text())
    assert set(kernel_calls) == {(2, 32, 4, 8)} and len(kernel_calls) >= 2  # the step and validation
    np.testing.assert_allclose(metrics[1], metrics[0], rtol=5e-3)


@pytest.mark.parametrize(("dtype", "uses_kernel"), [("bfloat16", True), ("float32", False)])
def test_teacher_uses_the_kernel_if_its_dtype_allows(kernel_calls, monkeypatch, dtype, uses_kernel):
    monkeypatch.setattr(trainer, "compile_and_measure", lambda lowered: (None, 0))  # tracing is enough
    teacher = create_tiny_lm(CONFIG.replace(head_dim=16, dtype=dtype))
    create_trainer(CONFIG, teacher=teacher, attention="cudnn")
    assert {shape[-1] for shape in kernel_calls} == ({8, 16} if uses_kernel else {8})
