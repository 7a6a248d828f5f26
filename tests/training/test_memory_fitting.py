import math
import re

import chex
import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.errors import JaxkvError
from jaxkv.runtime.gpu_targets import create_compile_only_devices
from jaxkv.runtime.sharding import make_mesh
from jaxkv.training import memory_fitting, trainer
from jaxkv.training.job import prepare_job
from jaxkv.training.memory_fitting import MemoryPlan, fit_step
from jaxkv.training.sharding import TrainingSharding

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def set_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(memory_fitting, "get_available_bytes", lambda: size)


def fit_linear_step(batch_size, requested=(1, False), compiler_limit=math.inf):
    """Fits a step of 100 resident bytes, 50 fixed ones, and 100 per sequence or 20 with remat."""
    compiled = []

    def measure(plan, max_temporary_bytes):
        compiled.append(plan)
        size = 50 + math.ceil(batch_size / plan.accumulate) * (20 if plan.remat else 100)
        return size if size <= compiler_limit else math.inf

    return fit_step(measure, MemoryPlan(*requested), batch_size, 100, 10, 40)[0], len(compiled)


@pytest.mark.parametrize(
    ("available_bytes", "batch_size", "requested", "expected"),
    [
        (2000, 16, (1, False), (1, False)),
        (1800, 16, (1, False), (2, False)),  # the whole batch would leave no headroom
        (900, 16, (1, False), (4, False)),  # three microbatches would pad two sequences
        (900, 17, (1, False), (3, False)),
        (300, 4096, (1, False), (4096, False)),
        (250, 16, (1, False), (16, True)),
        (170, 16, (1, False), (16, True)),  # the last plan needs no headroom
        (2000, 16, (8, False), (8, False)),
        (400, 16, (1, True), (2, True)),
    ],
)
def test_plan_fits_in_few_compilations(set_memory, available_bytes, batch_size, requested, expected):
    set_memory(available_bytes)
    plan, compilation_count = fit_linear_step(batch_size, requested)
    assert plan == expected and compilation_count <= 3


def test_program_rejected_by_the_compiler_is_split_into_microbatches(set_memory):
    class Rejected:
        def compile(self):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm")

    assert memory_fitting.compile_and_measure(Rejected()) == (None, math.inf)
    set_memory(1000)
    assert fit_linear_step(16, compiler_limit=900) == ((4, False), 2)
    with pytest.raises(JaxkvError, match="the compiler finds no memory for a step of one sequence"):
        fit_linear_step(16, compiler_limit=10)


def test_out_of_memory_error_reports_the_smallest_step(set_memory):
    set_memory(169)
    with pytest.raises(JaxkvError, match=r"take 100 B and a step of one sequence with remat 70 B, .* 169 B"):
        fit_linear_step(16)


def test_oversized_weights_are_rejected_before_anything_is_written(
    config_file, text_file, tmp_path, set_memory
):
    set_memory(50_000)
    with pytest.raises(JaxkvError, match=r"out of memory.*has 50.0 kB available; try a smaller model"):
        jaxkv.train(config_file, text_file, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_fitted_run_equals_the_unsplit_run(config_file, text_file, tmp_path, set_memory, capsys):
    unsplit = jaxkv.train(config_file, text_file, tmp_path / "unsplit")
    assert "to fit" not in capsys.readouterr().err
    set_memory(
        trainer.Trainer(
            prepare_job(config_file, text_file), TrainingSharding.create(None)
        ).memory_usage.total_bytes
    )
    fitted = jaxkv.train(config_file, text_file, tmp_path / "fitted")
    assert (
        len(re.findall(r"to fit the device's memory, using accumulate=[248]:", capsys.readouterr().err)) == 1
    )
    chex.assert_trees_all_close(fitted.metrics(), unsplit.metrics(), atol=1e-4, rtol=1e-4)
    assert (fitted.folder / "run.json").read_bytes() == (unsplit.folder / "run.json").read_bytes()


def test_plan_accounts_for_validation_memory(config_file, text_file, set_memory, monkeypatch):
    def measure(lowered):
        mask = jax.tree.leaves(lowered.args_info)[-1]  # validation's last argument; the step's is a scalar
        return None, 10**9 * mask.shape[-2] if mask.shape else 0

    set_memory(5 * 10**9)
    monkeypatch.setattr(trainer, "compile_and_measure", measure)
    assert trainer.Trainer(
        prepare_job(config_file, text_file), TrainingSharding.create(None)
    ).memory_plan == (2, False)


@pytest.mark.gpu_compiler
def test_gpt2_fits_a_t4_with_default_settings(set_memory, monkeypatch):
    monkeypatch.setenv("JAXKV_EMULATE", "gpu")
    monkeypatch.setattr("jaxkv.runtime.devices.get_cuda_generation", lambda: 7)
    set_memory(11.3e9)
    job = prepare_job("gpt2", [np.arange(2**16) % 50_257], batch=16, context=1024)
    fitted = trainer.Trainer(job, TrainingSharding(make_mesh(None, create_compile_only_devices("t4"))))
    assert (job.config.parameters, job.train.precision) == (124_439_808, "float32")
    analysis = fitted._compiled_steps.memory_analysis()
    assert analysis.argument_size_in_bytes + analysis.temp_size_in_bytes < 0.9 * 11.3e9
    assert fitted.memory_plan.accumulate <= 4 and not fitted.memory_plan.remat
