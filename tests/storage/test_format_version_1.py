"""Models, runs and comparisons that commit 4126e98 stored give the numbers that it gave."""

import re
import shutil
from pathlib import Path

import pytest

import jaxkv
from tests.training.fixtures import isolated_cache, no_plot  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_plot")

STORED = Path(__file__).with_name("version_1")


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    """Changes to a writable copy of a directory."""

    def enter_copy(directory):
        copy = shutil.copytree(directory, tmp_path / "stored")
        for path in (copy, *copy.rglob("*")):
            path.chmod(0o700)
        monkeypatch.chdir(copy)

    return enter_copy


@pytest.fixture
def forbid_training(monkeypatch):
    return lambda: monkeypatch.setattr("jaxkv.training.run.Trainer", None)


def test_model_generates_the_same_tokens():
    assert jaxkv.load(STORED / "model").generate("be", temperature=0).tokens == [1, 5, 11]


def test_finished_run_is_reused(enter_copy, forbid_training):
    enter_copy(STORED)
    forbid_training()
    assert jaxkv.train("tiny.toml", "names.txt", "model", seed=1).val_loss == 1.1293087005615234


def test_stopped_run_resumes_through_checkpoints_of_both_layouts(enter_copy, capsys):
    enter_copy(STORED)
    jaxkv.train("tiny.toml", "names.txt", "stopped-run", stop_at=15)
    assert "resuming at step 10" in capsys.readouterr().err
    result = jaxkv.train("tiny.toml", "names.txt", "stopped-run", save_every=1)
    assert "resuming at step 15" in capsys.readouterr().err
    assert result.val_loss == pytest.approx(1.19793282, abs=2e-5)
    assert sorted(path.name for path in (result.folder / "checkpoints").iterdir()) == ["18", "19"]


def test_comparison_is_reused(enter_copy, forbid_training):
    enter_copy(STORED)
    forbid_training()
    comparison = jaxkv.compare("tiny.toml", "names.txt", "comparison", kv_heads=[2, 1], seeds=1, speed=False)
    assert [variant.val_loss for variant in comparison.variants] == [1.197932815551758, 1.0445336023966472]


@pytest.mark.slow
def test_shared_files_load_resume_and_are_reused(shared_data, enter_copy, forbid_training, capsys):
    enter_copy(shared_data / "format-v1")
    assert jaxkv.load("model").generate("em", temperature=0).tokens == [5, 15, 2, 26]
    result = jaxkv.train("microgpt", "names.txt", "stopped-run", steps=60, batch=16)
    assert "resuming at step 30" in capsys.readouterr().err
    assert result.val_loss == pytest.approx(2.22308, abs=2e-5)
    forbid_training()
    comparison = jaxkv.compare(
        "microgpt", "names.txt", "comparison", kv_heads=[4, 1], seeds=2, steps=20, speed=False
    )
    assert [x.val_loss for x in comparison.variants] == pytest.approx([2.41309, 2.43378], abs=1e-5)


@pytest.mark.slow
def test_shared_comparison_is_extended_by_one_variant(shared_data, enter_copy, capsys):
    enter_copy(shared_data / "format-v1")
    options = {"kv_heads": [4, 2, 1], "seeds": 2, "steps": 20, "speed": False}
    comparison = jaxkv.compare("microgpt", "names.txt", "comparison", **options)
    assert re.findall(r"training (\S+)", capsys.readouterr().err) == ["kv2-seed0", "kv2-seed1"]
    assert [comparison[x].val_loss for x in ("MHA", "MQA")] == pytest.approx([2.41309, 2.43378], abs=1e-5)


def test_comparison_on_the_builtin_text_keeps_its_config(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "jaxkv.comparison.runner.ComparisonRunner.run", lambda runner, *_: runner.experiment.name
    )
    assert jaxkv.compare(out=tmp_path) == "sequence-copy"
    shutil.copy(STORED / "comparison" / "comparison.json", tmp_path)
    assert jaxkv.compare(out=tmp_path) == "tiny-gqa"
