import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest

from jaxkv.errors import JaxkvError
from jaxkv.storage.files import create_staging_directory, require_empty_directory, stage_directory, write_text
from jaxkv.storage.filesystem import delete_path
from jaxkv.storage.locks import DIRECTORY_LOCK_FILE, hold_lock, lock_directory
from jaxkv.storage.records import check_identity, write_record


def test_write_text_replaces_the_file_and_leaves_no_staging_directory(tmp_path):
    path = tmp_path / "new" / "a.txt"
    for text in ("first", "é\r\n"):
        write_text(path, text)
        assert path.read_bytes() == text.encode() and os.listdir(path.parent) == ["a.txt"]


def test_failed_write_keeps_the_previous_contents(tmp_path):
    write_text(tmp_path / "a.txt", "first")
    with pytest.raises(UnicodeEncodeError):
        write_text(tmp_path / "a.txt", "\ud800")
    assert (tmp_path / "a.txt").read_text() == "first" and os.listdir(tmp_path) == ["a.txt"]


def test_failed_commit_deletes_the_moved_files_and_truncates_the_staged_ones(tmp_path):
    (tmp_path / "marker").mkdir()  # a file cannot replace it
    with contextlib.ExitStack() as stack:
        with pytest.raises(IsADirectoryError), stage_directory(tmp_path, "marker") as staging:
            for name in ("marker", "weights"):
                (staging / name).write_text("text")
            file = stack.enter_context((staging / "marker").open())
        assert os.listdir(tmp_path) == ["marker"] and file.read() == ""


def test_marker_file_is_moved_last(tmp_path, monkeypatch):
    moved = []
    monkeypatch.setattr(os, "replace", lambda source, destination: moved.append(destination.name))
    with stage_directory(tmp_path, "b") as staging:
        for name in "abc":
            (staging / name).touch()
    assert sorted(moved) == list("abc") and moved[-1] == "b"


@pytest.mark.parametrize("name", [".writing-abc", "run.json.partial"])
def test_interrupted_write_of_the_identity_does_not_block_the_run(tmp_path, name):
    (tmp_path / name).touch()
    check_identity(tmp_path / "run.json", {"steps": 1})
    (tmp_path / "notes.txt").touch()
    with pytest.raises(JaxkvError, match="is not empty"):
        check_identity(tmp_path / "run.json", {"steps": 1})


def test_identity_mismatch_names_each_difference(tmp_path):
    write_record(tmp_path / "run.json", {"steps": 1, "data": "a", "layers": (1, 2)})
    check_identity(tmp_path / "run.json", {"steps": 1, "data": "a", "layers": (1, 2)})
    with pytest.raises(JaxkvError, match=r"differs in steps \(stored 1, requested 2\), data:"):
        check_identity(tmp_path / "run.json", {"steps": 2, "data": "b", "layers": (1, 2)})


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
from jaxkv.storage.files import reserve_empty_directory, stage_directory

def kill_at_event(event, arguments):
    if event == sys.argv[2] and pathlib.Path(arguments[0]).name.startswith(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_event)
directory = pathlib.Path(sys.argv[1])
with reserve_empty_directory(directory), stage_directory(directory, "config") as staging:
    for name in ("config", "tokenizer", "weights"):
        (staging / name).write_text(name)
"""


@pytest.mark.parametrize(
    ("event", "name", "expected_names"),
    [
        ("open", "weights", set()),
        ("os.rename", "config", set()),
        ("shutil.rmtree", ".writing-", {"config", "tokenizer", "weights"}),
    ],
    ids=["while writing", "between renames", "after the last rename"],
)
def test_killed_write_is_undone_unless_it_was_complete(tmp_path, event, name, expected_names):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path, event, name])
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.glob(".writing-*/"))
    if expected_names:
        with pytest.raises(JaxkvError, match="is not empty"):
            require_empty_directory(tmp_path)
    else:
        require_empty_directory(tmp_path)
    assert set(os.listdir(tmp_path)) - {DIRECTORY_LOCK_FILE} == expected_names


def test_staging_directory_in_use_is_kept_and_an_abandoned_one_is_deleted(tmp_path):
    with create_staging_directory(tmp_path) as in_use:
        (tmp_path / ".writing-abandoned").mkdir()
        write_text(tmp_path / "a.txt", "text")
        assert list(tmp_path.glob(".writing-*/")) == [in_use]


def test_file_manager_metadata_does_not_make_a_directory_non_empty(tmp_path):
    (tmp_path / ".DS_Store").touch()
    require_empty_directory(tmp_path)
    assert os.listdir(tmp_path) == [".DS_Store"]


def test_files_are_flushed_before_they_are_renamed(tmp_path, monkeypatch):
    flushed_sizes, replace = {}, os.replace

    def check_and_replace(source, destination):
        assert flushed_sizes[source.stat().st_ino] == 4
        replace(source, destination)

    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed_sizes.update({os.fstat(fd).st_ino: os.fstat(fd).st_size})
    )
    monkeypatch.setattr(os, "replace", check_and_replace)
    write_text(tmp_path / "a.txt", "text")
    assert tmp_path.stat().st_ino in flushed_sizes


def test_deleted_files_are_truncated_but_linked_ones_keep_their_contents(tmp_path):
    directory = tmp_path / "checkpoint"
    directory.mkdir()
    for path in (directory / "private", tmp_path / "hard", tmp_path / "symbolic"):
        path.write_text("text")
    (directory / "hard").hardlink_to(tmp_path / "hard")
    (directory / "symbolic").symlink_to(tmp_path / "symbolic")
    with (directory / "private").open() as file:
        delete_path(directory)
        assert file.read() == ""
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "hard": "text",
        "symbolic": "text",
    }


def test_directory_lock_does_not_depend_on_the_cache_directory_or_the_path(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with lock_directory(tmp_path / "run"):
        monkeypatch.setenv("JAXKV_CACHE", str(tmp_path / "other"))
        with hold_lock(tmp_path / "link" / DIRECTORY_LOCK_FILE, blocking=False) as is_acquired:
            assert not is_acquired
    assert os.listdir(tmp_path) == ["link"]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        Exception("Error while serializing: I/O error: No space left on device (os error 28)"),
        ValueError("RESOURCE_EXHAUSTED: Error writing local file [os_error_code='28']"),
    ],
)
def test_full_disk_is_one_os_error_that_names_the_directory(tmp_path, error):
    with pytest.raises(OSError) as caught, stage_directory(tmp_path, "a"):
        raise error
    assert str(caught.value).startswith(f"cannot write to {tmp_path}: No space left on device;")
    assert caught.value.errno == errno.ENOSPC and os.listdir(tmp_path) == []
