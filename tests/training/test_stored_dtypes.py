"""A run that one device started continues on another that has other default dtypes."""

import functools
import importlib
import json
import shutil
import sys

import numpy as np
import pytest

import jaxkv
from jaxkv.config.conversion import ConversionConfig, ConversionTarget
from jaxkv.conversion import converter
from jaxkv.errors import JaxkvError
from jaxkv.storage.records import write_record
from jaxkv.training import api, run
from tests.helpers import create_tiny_config, create_tiny_lm

pytestmark = pytest.mark.usefixtures("no_plot")

TOKENS = np.arange(2000) % 61


@pytest.fixture
def use_device(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def use_device(name):
        monkeypatch.setenv("JAXKV_EMULATE", {"cpu": "", "tpu": "tpu"}.get(name, "gpu"))
        generation = {"t4": 7, "a100": 8}.get(name, 0)
        monkeypatch.setattr("jaxkv.runtime.devices.get_cuda_generation", lambda: generation)

    return use_device


class Interrupted(Exception):
    """Carries the job and the directory of a run."""


@pytest.fixture
def start_run(monkeypatch):
    """Calls a function until its run has claimed a directory, and returns the job and that directory."""

    def claim_directory(job, directory, *arguments, **options):
        run.records.check_identity(directory / "run.json", job.identity)
        write_record(directory / "run.json", job.identity)
        raise Interrupted(job, directory)

    for name in ("training.api", "conversion.api", "comparison.api"):
        importlib.import_module(f"jaxkv.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("jaxkv.") and module is not run and "run_job" in vars(module):
            monkeypatch.setattr(module, "run_job", claim_directory)

    def start_run(function):
        with pytest.raises(Interrupted) as caught:
            function()
        return caught.value.args

    return start_run


@pytest.mark.parametrize("entry_point", ["train", "train --out", "sample", "compare", "compare --out"])
@pytest.mark.parametrize(
    ("first", "second", "precision"), [("cpu", "tpu", "float32"), ("a100", "t4", "bfloat16")]
)
def test_stored_run_keeps_its_precision(
    config_file, text_file, use_device, start_run, entry_point, first, second, precision
):
    function = {"train": jaxkv.train, "sample": api.get_or_train_model, "compare": jaxkv.compare}[
        entry_point.split()[0]
    ]
    arguments = [config_file, text_file, *["out"] * entry_point.endswith("--out")]
    use_device(first)
    _, directory = start_run(lambda: function(*arguments))
    use_device(second)
    job, resumed_directory = start_run(lambda: function(*arguments))
    assert (job.train.precision, resumed_directory) == (precision, directory)
    # A new run takes this device's default.
    assert start_run(lambda: function(config_file, text_file, seed=9))[0].train.precision != precision


@pytest.mark.parametrize(("first", "second"), [("t4", "a100"), ("cpu", "t4")])
def test_distillation_keeps_its_precision(use_device, start_run, first, second):
    config = ConversionConfig(method="mean", steps=5, context=16, max_tokens=64)
    distiller = converter.Converter.from_model(
        create_tiny_lm(create_tiny_config(num_layers=1, num_kv_heads=4)), TOKENS, None, config, False
    )
    use_device(first)
    job, directory = start_run(lambda: distiller.convert_model(ConversionTarget(2)))
    use_device(second)
    resumed, resumed_directory = start_run(lambda: distiller.convert_model(ConversionTarget(2)))
    assert resumed_directory == directory
    assert resumed.train.precision == job.train.precision == {"t4": "float32", "cpu": "bfloat16"}[first]


@pytest.mark.parametrize("open_model", [str, jaxkv.load], ids=["path", "LM"])
@pytest.mark.parametrize(("first", "second", "out"), [("t4", "a100", None), ("a100", "t4", "out")])
@pytest.mark.slow
def test_bfloat16_fine_tune_resumes_on_another_device(use_device, start_run, first, second, out, open_model):
    create_tiny_lm(create_tiny_config(num_layers=1, dtype="bfloat16")).save("base")
    directories = []
    for device in (first, second):
        use_device(device)
        models = {"model": open_model("base"), "teacher": open_model("base")}
        job, directory = start_run(functools.partial(jaxkv.train, None, TOKENS, out, context=16, **models))
        assert {x.config.dtype for x in (job, job.base_model, job.teacher)} == {"bfloat16"}
        directories.append(directory)
    assert directories[0] == directories[1]


def test_fine_tune_that_an_earlier_release_stored_in_float16_resumes(use_device, start_run):
    create_tiny_lm(create_tiny_config(num_layers=1, dtype="bfloat16")).save("base")
    start_run(lambda: jaxkv.train(jaxkv.load("base", dtype="float16"), TOKENS, "out", context=16))
    assert start_run(lambda: jaxkv.train("base", TOKENS, "out", context=16))[0].config.dtype == "float16"


def test_model_loaded_on_a_t4_is_saved_and_exported_exactly(use_device):
    lm = create_tiny_lm(create_tiny_config(num_layers=1, dtype="bfloat16"))
    lm.variables["params"]["embedding"] = expected = lm.variables["params"]["embedding"].at[0, 0].set(1e-9)
    lm.save("base")
    use_device("t4")
    rounded = jaxkv.load("base")
    assert rounded.variables["params"]["embedding"][0, 0] == 0
    rounded.save("saved")
    jaxkv.export(rounded, "exported")
    use_device("cpu")
    for name in ("saved", "exported"):
        np.testing.assert_array_equal(
            jaxkv.load(name).variables["params"]["embedding"], expected, strict=True
        )


def test_run_from_before_max_new_tokens_was_read_resumes(start_run):
    def train(**defaults):
        return start_run(
            lambda: jaxkv.train(create_tiny_lm(defaults=jaxkv.Settings(**defaults)), TOKENS, context=16)
        )[1]

    assert train(top_k=5) == train(top_k=5, max_new_tokens=2048) != train(top_k=6, max_new_tokens=2048)


def test_explicit_precision_is_never_replaced(config_file, text_file, use_device, start_run):
    _, directory = start_run(lambda: jaxkv.train(config_file, text_file))
    use_device("a100")
    with pytest.raises(JaxkvError, match=r"differs in precision \(stored float32, requested bfloat16\):"):
        jaxkv.train(config_file, text_file, directory, precision="bfloat16")
    with pytest.raises(JaxkvError, match=r"differs in steps \(stored 10, requested 20\):"):
        jaxkv.train(config_file, text_file, directory, steps=20)
    job, other_directory = start_run(lambda: jaxkv.train(config_file, text_file, precision="bfloat16"))
    assert job.train.precision == "bfloat16" and other_directory != directory


def test_unreadable_record_of_another_run_is_ignored(config_file, text_file, use_device, start_run):
    _, directory = start_run(lambda: jaxkv.train(config_file, text_file))
    for name, content in {"small-0": "{", "small-00": "[]"}.items():
        (directory.parent / name).mkdir()
        (directory.parent / name / "run.json").write_text(content)
    use_device("tpu")
    assert start_run(lambda: jaxkv.train(config_file, text_file))[1] == directory


@pytest.mark.slow
def test_format_version_1_runs_continue_on_an_accelerator(
    shared_data, tmp_path, use_device, monkeypatch, capsys
):
    stored = shutil.copytree(shared_data / "format-v1", tmp_path / "stored")
    for path in (stored, *stored.rglob("*")):
        path.chmod(0o700)
    data = stored / "names.txt"
    use_device("a100")
    result = jaxkv.train("microgpt", data, stored / "stopped-run", steps=60, batch=16)
    assert result.val_loss == pytest.approx(2.22308, abs=2e-5)
    assert "resuming at step 30" in capsys.readouterr().err
    assert json.loads((result.folder / "run.json").read_text())["precision"] == "float32"

    monkeypatch.setattr(run, "Trainer", None)  # finished runs train nothing
    assert jaxkv.train("microgpt", data, result.folder, steps=60, batch=16) == result
    comparison = jaxkv.compare(
        "microgpt", data, stored / "comparison", kv_heads=[4, 1], seeds=2, steps=20, speed=False
    )
    assert [x.val_loss for x in comparison.variants] == pytest.approx([2.41309, 2.43378], abs=1e-5)
