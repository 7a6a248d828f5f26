"""Runs a benchmark's object in a process of its own, and calls its methods through JSON lines."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the workers share one device
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    ),
}


class WorkerError(Exception):
    """The worker's process has ended. The message is the end of its log."""


class Worker:
    def __init__(self, class_path: str, *arguments: str, python: str | None = None) -> None:
        """Start creating `class_path(*arguments)`, where the path is as in "engines:Jaxkv"."""
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (the process writes to it)
        self._process = subprocess.Popen(
            [python or sys.executable, __file__, class_path, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | _ENVIRONMENT,
        )

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            status = self._process.wait()
            self._log.seek(0)
            raise WorkerError(f"{self._log.read()[-3000:]}exit status {status}") from None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._process.communicate()


def serve(class_path: str, *arguments: str) -> None:
    # Libraries print to standard output too, so the responses get a descriptor of their own.
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    instance = pkgutil.resolve_name(class_path)(*arguments)
    for line in sys.stdin:
        method, *method_arguments = json.loads(line)
        print(json.dumps(getattr(instance, method)(*method_arguments)), file=responses)


if __name__ == "__main__":
    serve(*sys.argv[1:])
