import dataclasses
import json

import chex
import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.config.files import read_config
from jaxkv.config.sources import list_presets
from jaxkv.config.training import SHORT_NAMES, TrainKwargs
from jaxkv.errors import JaxkvError
from jaxkv.training import run
from jaxkv.training.api import get_or_train_model
from jaxkv.training.job import prepare_job
from tests.helpers import create_tiny_lm

pytestmark = pytest.mark.usefixtures("no_plot")


def load_weights(result):
    return jax.device_get(result.load().variables)


def test_training_reduces_loss_and_reports_the_saved_models_loss(config_file, text_file, text, tmp_path):
    result = jaxkv.train(config_file, text_file, tmp_path / "run")
    lm, records = jaxkv.load(tmp_path / "run"), result.metrics()
    held_out = lm.encode(text[int(0.9 * len(text)) :])
    sequences = [held_out[start : start + 17] for start in range(0, len(held_out) - 1, 16)]
    logits = np.concatenate([lm.logits(sequence[:-1]) for sequence in sequences])
    losses = np.logaddexp.reduce(logits, -1) - logits[np.arange(len(logits)), held_out[1:]]
    assert result.val_loss == pytest.approx(losses.mean(), abs=1e-5)
    assert result.val_loss == records[-1]["val_loss"] < records[0]["loss"] - 0.5
    assert [record["step"] for record in records] == list(range(1, 11))
    assert result.parameters == sum(weight.size for weight in jax.tree.leaves(lm.variables))


def test_weights_depend_on_the_seed_but_not_on_line_endings(config_file, text_file, text, tmp_path):
    (tmp_path / "crlf.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    lf = jaxkv.train(config_file, text_file, tmp_path / "lf")
    crlf = jaxkv.train(config_file, tmp_path / "crlf.txt", tmp_path / "crlf")
    chex.assert_trees_all_equal(load_weights(lf), load_weights(crlf))
    assert jaxkv.train(config_file, text_file, tmp_path / "other", seed=1).val_loss != lf.val_loss


def test_directory_of_another_run_is_rejected_and_unchanged(config_file, text_file, text, tmp_path):
    directory = jaxkv.train(config_file, text_file, tmp_path / "run").folder
    before = {path: path.read_bytes() for path in directory.iterdir()}
    for data, changes, message in [
        (text_file, {"steps": 20}, r"steps \(stored 10, requested 20\)"),
        (text_file, {"kv_heads": 1}, "num_kv_heads"),
        (text_file, {"tokenizer": "byte"}, "tokenizer"),
        ([text + "key"], {}, "differs in data"),
        ([text.replace("q", "Q")], {}, "differs in tokenizer"),
    ]:
        with pytest.raises(JaxkvError, match=f"holds another run, .*{message}"):
            jaxkv.train(config_file, data, directory, **changes)
    assert before == {path: path.read_bytes() for path in directory.iterdir()}
    for occupied, message in ((tmp_path, "is not empty"), (text_file, "is a file")):
        with pytest.raises(JaxkvError, match=message):
            jaxkv.train(config_file, text_file, occupied)


def test_cached_model_is_reused_until_data_or_config_changes(config_file, text_file, text, monkeypatch):
    first = get_or_train_model(config_file, text_file)
    with monkeypatch.context() as patch:
        patch.setattr(run, "Trainer", None)
        assert get_or_train_model(config_file, text_file, save_every=5) == first
    assert get_or_train_model(config_file, text_file, seed=1) != first
    text_file.write_text(text + "key")
    assert get_or_train_model(config_file, text_file) != first


def test_truncated_weights_are_retrained(config_file, text_file, tmp_path, capsys):
    first = jaxkv.train(config_file, text_file, tmp_path / "run")
    path = first.folder / "weights.safetensors"
    contents = path.read_bytes()
    path.write_bytes(contents[:-100])
    assert jaxkv.train(config_file, text_file, first.folder) == first
    assert path.read_bytes() == contents and "training again" in capsys.readouterr().err


def test_fine_tuning_starts_from_the_base_model_and_does_not_modify_it(
    config_file, text_file, text, tmp_path
):
    base = jaxkv.train(config_file, text_file, tmp_path / "base")
    lm, options = base.load(), {"optimizer": "muon", "learning_rate": 0.05, "steps": 10, "batch": 8}
    before = lm.logits("the key")
    tuned = jaxkv.train(lm, text_file, tmp_path / "tuned", **options)
    assert tuned.metrics()[0]["loss"] < base.metrics()[0]["loss"] - 0.5 and tuned.val_loss < base.val_loss
    assert (lm.logits("the key") == before).all()
    assert jaxkv.train(config_file, text_file, tuned.folder, model=base.folder, optimizer="muon") == tuned
    for model, data, changes, message in [
        (tuned.folder, text_file, options, "differs in starting model"),
        (lm, text_file, {"kv_heads": 1}, "cannot change the weights' shapes"),
        (lm, text_file, {"tokenizer": "byte"}, "its own tokenizer"),
        (lm, [text + "Ω"], {}, "lacks 'Ω'"),
    ]:
        with pytest.raises(JaxkvError, match=message):
            jaxkv.train(model, data, tuned.folder, **changes)
    with pytest.raises(JaxkvError, match="lacks 'Ω'"):
        lm.generate("the Ω")


@pytest.mark.slow
def test_distillation_reduces_the_kl_divergence(config_file, text_file, tmp_path):
    teacher = jaxkv.train(config_file, text_file, tmp_path / "teacher").load()
    student = jaxkv.train(config_file, text_file, tmp_path / "student", teacher=teacher, kv_heads=1, seed=1)
    first, *_, last = (record["loss"] for record in student.metrics())
    assert 0 < last < first / 2 < 1
    with pytest.raises(JaxkvError, match="same tokenizer"):
        prepare_job(teacher, text_file, teacher=jaxkv.random_model(teacher.config))


@pytest.mark.slow
def test_model_trained_on_lines_samples_whole_lines(config_file, tmp_path):
    names = ["anna", "bob", "cecil"]
    lm = jaxkv.train(config_file, names * 20, tmp_path / "run", lines=True, steps=80).load()
    samples = lm.generate([""] * 16, temperature=0.5, seed=0)
    assert {(sample.text, sample.finish_reason) for sample in samples} == {(name, "stop") for name in names}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stepz": 3}, "did you mean 'steps'"),
        ({"steps": 0}, "steps must be between"),
        ({"kv_heads": 3}, "must divide"),
        ({"context": 17}, "exceeds the model's max_context"),
        ({"precision": "fp16"}, "precision"),
        ({"mesh": {"data": 64}}, "needs 64 devices"),
    ],
)
def test_invalid_settings_are_rejected_before_anything_is_written(
    config_file, text_file, tmp_path, changes, message
):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.train(config_file, text_file, tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_tiny_presets_differ_only_in_kv_heads():
    jobs = [prepare_job(f"tiny-{kind}") for kind in ("mha", "gqa", "mqa")]
    assert [job.config.num_kv_heads for job in jobs] == [8, 2, 1]
    assert len({(job.config.replace(num_kv_heads=1), job.train) for job in jobs}) == 1
    assert read_config(list_presets()["shakespeare-char"]).parameters <= 850_000


def test_train_command_matches_the_python_api(config_file, text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.undo()  # this test checks the plot
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    main(["train", str(config_file), "--data", str(text_file), "--set", "seed=2", "lines=false", "--json"])
    printed = json.loads(capsys.readouterr().out)
    result = jaxkv.train(config_file, text_file, seed=2)
    assert (printed["val_loss"], printed["parameters"]) == (result.val_loss, result.parameters)
    assert printed["folder"] == str(result.folder) and result.folder.parent.name == "runs"
    assert (result.folder / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_train_kwargs_are_the_config_fields_and_the_short_names():
    fields = (*dataclasses.fields(jaxkv.ModelConfig), *dataclasses.fields(jaxkv.TrainConfig))
    assert TrainKwargs.__optional_keys__ == {field.name for field in fields} | SHORT_NAMES.keys()
    assert not TrainKwargs.__required_keys__


def test_two_base_models_are_rejected():
    with pytest.raises(JaxkvError, match="pass only one"):
        jaxkv.train(create_tiny_lm(), model=create_tiny_lm())
