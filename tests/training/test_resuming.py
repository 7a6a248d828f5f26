import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import jaxkv
from jaxkv.errors import JaxkvError
from jaxkv.storage.records import RUN_FILE, write_record
from jaxkv.training.checkpoints import CheckpointStore
from jaxkv.training.job import prepare_job
from jaxkv.training.resuming import find_default_directory
from jaxkv.training.trainer import Trainer
from tests.helpers import create_random_tokens, create_tiny_lm

pytestmark = pytest.mark.usefixtures("no_plot")

# Kills itself just before it renames the temporary directory of step 8.
KILLED_WHILE_SAVING = """
    import os, pathlib, signal, sys
    import jaxkv

    def kill_at_rename(event, arguments):
        if event == "os.rename" and pathlib.Path(arguments[1]).name == "8":
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_rename)
    jaxkv.train(*sys.argv[1:], save_every=1)
"""


@pytest.fixture
def train(config_file, text_file, tmp_path):
    return lambda name, **options: jaxkv.train(config_file, text_file, tmp_path / name, **options)


def assert_same_run(actual, expected):
    """Every step's loss, gradient norm and learning rate, and the weights, are bitwise equal."""
    for name in ("metrics.jsonl", "weights.safetensors"):
        assert (actual.folder / name).read_bytes() == (expected.folder / name).read_bytes()


def flip_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def call_after_step(monkeypatch, step, action):
    run_steps = Trainer.run_steps

    def run_steps_then_act(trainer, steps):
        records = run_steps(trainer, 1)
        if trainer.step == step:
            action(trainer)
        return records

    monkeypatch.setattr(Trainer, "run_steps", run_steps_then_act)


def test_resumed_run_equals_uninterrupted_run(train, capsys):
    stopped = train("resumed", stop_at=5)
    assert (stopped.steps, stopped.finished) == (5, False) and stopped.load().generate("the", seed=0).text
    assert_same_run(train("resumed"), train("uninterrupted"))
    assert "resuming at step 5" in capsys.readouterr().err


@pytest.mark.slow
def test_run_resumes_after_sigkill_during_a_save(train, config_file, text_file, tmp_path, capsys):
    script = textwrap.dedent(KILLED_WHILE_SAVING)
    killed = subprocess.run([sys.executable, "-c", script, config_file, text_file, tmp_path / "killed"])
    checkpoints = tmp_path / "killed" / "checkpoints"
    assert killed.returncode == -signal.SIGKILL
    assert CheckpointStore(checkpoints).list_steps() == [6, 7] and list(checkpoints.glob("8.*"))
    assert_same_run(train("killed", save_every=4), train("uninterrupted"))
    assert "resuming at step 7" in capsys.readouterr().err
    assert sorted(path.name for path in checkpoints.iterdir()) == ["7", "8"]


def test_sigint_saves_a_checkpoint(train, monkeypatch, capsys):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, 3, lambda trainer: signal.raise_signal(signal.SIGINT))
        train("interrupted")
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert_same_run(train("interrupted"), train("uninterrupted"))
    assert "resuming at step 3" in capsys.readouterr().err


@pytest.mark.slow
def test_damaged_checkpoint_is_reported_and_skipped(train, tmp_path, capsys):
    uninterrupted, stopped = train("uninterrupted"), train("stopped", save_every=3, stop_at=6).folder
    corruptions = {
        "missing": (lambda path: path.unlink(), "lacks state/"),
        "truncated": (lambda path: os.truncate(path, path.stat().st_size // 2), "has a corrupt or truncated"),
        "flipped": (flip_bit, "has a corrupt or truncated"),
        "unlisted": (lambda path: (path.parents[3] / "checksums.json").unlink(), "lacks checksums.json"),
    }
    for name, (corrupt, reason) in corruptions.items():
        newest = shutil.copytree(stopped, tmp_path / name) / "checkpoints" / "6"
        corrupt(max(newest.glob("state/ocdbt.process_0/d/*"), key=os.path.getsize))
        capsys.readouterr()
        assert_same_run(train(name, save_every=6), uninterrupted)
        log = capsys.readouterr().err
        assert f"{newest} {reason}" in log and "resuming at step 3" in log


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.EIO, "Input/output error"), "cannot read .*6: Input/output error"),
        (ValueError("UNKNOWN: Failed to read [os_error_code='5']"), "cannot read .*6: Input/output error"),
        (ValueError("no metadata"), r"6 is intact, but cannot be read \(no metadata\)"),
    ],
)
def test_read_error_stops_the_run_and_deletes_nothing(train, monkeypatch, capsys, error, message):
    directory = train("run", save_every=3, stop_at=6).folder
    files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    with monkeypatch.context() as patch, pytest.raises(OSError, match=message):
        patch.setattr("orbax.checkpoint.StandardCheckpointer.restore", mock.Mock(side_effect=error))
        train("run", stop_at=2)
    assert files == {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    assert train("run").finished and "resuming at step 6" in capsys.readouterr().err


def test_last_step_is_kept_if_the_model_cannot_be_written(train, monkeypatch):
    expected = train("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output error"):
        error = OSError(errno.EIO, "Input/output error")
        patch.setattr("jaxkv.checkpoints.model_directory.save_file", mock.Mock(side_effect=error))
        train("run")
    monkeypatch.setattr(Trainer, "run_steps", None)
    assert_same_run(actual := train("run"), expected)
    assert actual.val_loss == expected.val_loss


def test_second_trainer_waits_for_the_first_and_reuses_its_result(train, tmp_path, monkeypatch):
    is_waiting, futures, second_steps = threading.Event(), [], []
    monkeypatch.setattr("jaxkv.storage.locks.logger", mock.Mock(info=lambda *_: is_waiting.set()))

    def start_second_trainer(record):
        if record["step"] == 1:
            monkeypatch.setenv("JAXKV_CACHE", str(tmp_path / "other-cache"))
            futures.append(executor.submit(train, "run", callback=second_steps.append))
            assert is_waiting.wait(timeout=120)

    with ThreadPoolExecutor() as executor:
        first = train("run", callback=start_second_trainer)
    assert futures[0].result() == first and not second_steps


@pytest.mark.parametrize("last_finite_step", [5, 6], ids=["between saves", "just before a save"])
def test_non_finite_loss_stops_the_run_and_is_never_saved(train, monkeypatch, last_finite_step):
    def inject_nan(trainer):
        trainer.state.params["final_norm"] *= float("nan")

    with (
        monkeypatch.context() as patch,
        pytest.raises(JaxkvError, match=r"not finite at step 6.*--stop-at 3 "),
    ):
        call_after_step(patch, last_finite_step, inject_nan)
        train("diverged", save_every=3)
    assert_same_run(train("diverged"), train("uninterrupted"))


@pytest.mark.slow
@pytest.mark.parametrize("damaged_step", [3, 6])
def test_unreadable_metadata_does_not_prevent_saving_or_displace_a_valid_checkpoint(train, damaged_step):
    checkpoints = train("run", save_every=3, stop_at=6).folder / "checkpoints"
    (checkpoints / str(damaged_step) / "state" / "_CHECKPOINT_METADATA").write_text("{")
    train("run", stop_at=8)
    assert CheckpointStore(checkpoints).list_steps() == [9 - damaged_step, 8]


def test_base_model_is_not_hashed_again_for_each_earlier_run(tmp_path, monkeypatch):
    job = prepare_job(model=create_tiny_lm(), data=np.array(create_random_tokens(400)), context=16)
    for seed in (1, 2):
        write_record(tmp_path / f"{job.name}-{seed}" / RUN_FILE, job.identity | {"seed": seed})
    monkeypatch.setattr("jaxkv.training.job.compute_model_fingerprint", None)
    assert find_default_directory(job, tmp_path)[1] == tmp_path / job.directory_name


def test_run_without_a_checkpoint_does_not_import_orbax(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    assert train("run").finished
