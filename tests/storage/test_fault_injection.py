"""Fails each file system call of train, convert, export and compare in turn, and then repeats the command.

The test injects at an evenly spaced sample of the calls. For all of them, run
`python -m tests.storage.test_fault_injection [--samples N] [COMMAND ...]`.
"""

import argparse
import contextlib
import ctypes
import errno
import io
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest

ARGUMENTS = {
    "train": "{root}/small.toml --data {root}/text.txt --save-every 3",
    "convert": "--model {root}/exported --kv-heads 1 --data {root}/text.txt --method mean --steps 2 "
    "--batch 8",
    "export": "--model {root}/model",
    "compare": "{root}/small.toml --data {root}/text.txt --kv-heads 2 --seeds 2 --no-speed",
}
CONFIG = (
    "[model]\nnum_layers = 1\nhidden_size = 16\nnum_heads = 4\nnum_kv_heads = 2\nmlp_size = 16\n"
    "max_context = 16\n[train]\nsteps = 10\nbatch = 8\nlearning_rate = 0.05\n"
)
# Which checkpoints remain depends on where a run was interrupted, and the rest is deleted by the next write.
UNCOMPARED = re.compile(r"checkpoints/|\.writing-|\.jaxkv\.lock")


class ProgressTracker:
    """Fails if a step is trained again after it was saved, or heads are merged again after distilling."""

    def __init__(self):
        from jaxkv.conversion.converter import Converter
        from jaxkv.training.run import _TrainingLoop

        self.saved_steps = {}

        def wrap(owner, name, before=lambda _: None, after=lambda _: None):
            method = getattr(owner, name)

            def wrapper(instance, *arguments):
                before(instance)
                result = method(instance, *arguments)
                after(instance)
                return result

            setattr(owner, name, wrapper)

        def record_save(loop):
            self.saved_steps[loop.directory] = loop.trainer.step

        def check_step(loop):
            assert loop.trainer.step >= self.saved_steps.get(loop.directory, 0), "saved steps were lost"

        def check_merge(converter):
            assert not self.saved_steps, "the merged model was lost"

        wrap(_TrainingLoop, "_save_checkpoint", after=record_save)
        wrap(_TrainingLoop, "_write_result", after=record_save)
        wrap(_TrainingLoop, "_run_steps", before=check_step)
        wrap(Converter, "_convert_weights", before=check_merge)


def run_command(command, root, *flags):
    """The error message, or None if the command succeeded."""
    from jaxkv.cli import main

    log = io.StringIO()
    handler = logging.StreamHandler(log)
    logging.root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            main([command, *ARGUMENTS[command].format(root=root).split(), "--out", f"{root}/out", *flags])
    except SystemExit as error:
        python_error = error.__context__
        assert python_error.__suppress_context__ and not python_error.__cause__, repr(python_error)
        return error.code
    finally:
        logging.root.removeHandler(handler)
        assert not re.search("Traceback|/orbax/", log.getvalue()), log.getvalue()[:1000]


def read_outputs(root):
    paths = (path for path in (root / "out").rglob("*") if path.is_file())
    return {str(path): path.read_bytes() for path in paths if not UNCOMPARED.search(str(path))}


def create_inputs(root):
    import jaxkv
    from jaxkv.data.tokenizers import CharTokenizer
    from tests.helpers import create_random_tokens, create_tiny_lm

    (root / "small.toml").write_text(CONFIG)
    (root / "text.txt").write_text("".join("abcdefgh"[x] for x in create_random_tokens(600, vocab_size=8)))
    config = jaxkv.read_config(root / "small.toml").replace(vocab_size=8)
    create_tiny_lm(config, CharTokenizer("abcdefgh"), jaxkv.Settings(top_k=3)).save(root / "model")
    jaxkv.export(root / "model", root / "exported")


def inject_faults(command, sample_count, root, tracker):
    """The number of failed checks, each of which is printed."""
    library, snapshot = ctypes.CDLL(None), root.with_name(f"before-{command}")
    library.get_call.restype = ctypes.c_char_p
    for name in ("out", "cache"):
        shutil.rmtree(root / name, ignore_errors=True)
    tracker.saved_steps = {}
    assert run_command(command, root) is None
    expected = read_outputs(root)
    for name in ("out", "cache"):
        shutil.rmtree(root / name, ignore_errors=True)
    tracker.saved_steps = {}
    if command == "train":  # so that the faults also hit the restoring of a checkpoint
        assert run_command(command, root, "--stop-at", "6") is None
    shutil.copytree(root, snapshot)
    initial_steps = tracker.saved_steps

    def run_with_fault(index, code):
        shutil.rmtree(root)
        shutil.copytree(snapshot, root)
        tracker.saved_steps = dict(initial_steps)
        library.start_injection(bytes(root), index, code)
        try:
            return run_command(command, root), library.stop_injection()
        finally:
            library.stop_injection()

    failure_count = total_error_count = 0
    for code in (errno.EIO, errno.ENOSPC):
        call_count, error_count = run_with_fault(-1, code)[1], 0
        stride = -(-call_count // (sample_count or call_count))
        indices = range(stride // 2, call_count, stride)
        for index in indices:
            try:
                if message := run_with_fault(index, code)[0]:
                    error_count += 1
                    assert re.fullmatch(f"jaxkv: cannot .*{os.strerror(code)}.*", message), message
                    assert len(message) < 300, message
                    message = run_command(command, root)
                    assert message is None, f"the rerun failed: {message}"
                actual = read_outputs(root)
                assert actual == expected, [x for x in actual | expected if actual.get(x) != expected.get(x)]
            except Exception:
                failure_count += 1
                print(f"{command}: {os.strerror(code)} at call {index}, {library.get_call(index).decode()}")
                print(traceback.format_exc(limit=-4), flush=True)
        print(f"{command}: {os.strerror(code)} at {len(indices)} of {call_count} calls: {error_count} errors")
        total_error_count += error_count
    return failure_count + (total_error_count == 0)  # with no error, the injection had no effect


def run_all(commands, sample_count):
    from jaxkv.runtime.startup import start_runtime

    start_runtime()  # keeps the compilation cache outside the directory of the faults
    with (
        tempfile.TemporaryDirectory() as directory,
        # Rendering takes longer than the commands do, and a PDF or SVG differs between runs.
        mock.patch("matplotlib.figure.Figure.savefig", lambda _, path: path.write_bytes(b"image")),
    ):
        root, tracker = Path(directory, "root").resolve(), ProgressTracker()
        root.mkdir()
        os.environ["JAXKV_CACHE"] = str(root / "cache")
        create_inputs(root)
        return sum(inject_faults(command, sample_count, root, tracker) for command in commands)


def run_preloaded(arguments):
    with tempfile.TemporaryDirectory() as directory:
        library, source = f"{directory}/fault_injection.so", Path(__file__).with_name("fault_injection.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-fno-builtin", "-o", library, source, "-ldl"], check=True)
        command = [sys.executable, "-u", "-m", "tests.storage.test_fault_injection", *arguments]
        environment = os.environ | {"LD_PRELOAD": library}
        return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_commands_report_each_fault_and_lose_no_work():
    assert run_preloaded(["--samples", "2"]) == 0


if __name__ == "__main__":
    if not hasattr(ctypes.CDLL(None), "start_injection"):
        sys.exit(run_preloaded(sys.argv[1:]))
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # as the command line sets it
    sys.modules["torch"] = None  # transformers spends seconds importing it
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int)
    parser.add_argument("commands", nargs="*", default=list(ARGUMENTS))
    options = parser.parse_args()
    sys.exit(bool(run_all(options.commands, options.samples)))
