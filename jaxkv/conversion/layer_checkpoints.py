"""Checkpoints a pass over a model's layers, so that an interrupted calibration resumes at its layer."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from flax import serialization

from jaxkv.reporting.logs import logger
from jaxkv.reporting.progress import ProgressBar
from jaxkv.storage.files import stage_directory
from jaxkv.storage.filesystem import delete_path, list_names

type Arrays = dict[str, Any]  # nested dicts and lists of arrays


@dataclasses.dataclass(frozen=True)
class LayerPass:
    """A loop whose steps each return one layer's result, and the state that the next step needs.

    `directory` holds every finished step's result, and the latest state. A checkpoint that cannot be read is
    recomputed, and one that cannot be written is skipped.
    """

    title: str
    layer_count: int
    directory: Path
    progress: bool

    def run_steps(
        self, initialize: Callable[[], Arrays], run_step: Callable[[int, Arrays], tuple[Arrays, Arrays]]
    ) -> list[Arrays]:
        """Each step's result. `initialize` returns the first state, and is not called after a resume."""
        results, state = self._read_checkpoint() or ([], initialize())
        if results and self.progress:
            logger.info(f"{self.title}: resuming after {len(results)} of {self.layer_count}")
        is_writable = True
        with ProgressBar(self.title, self.layer_count, len(results), self.progress) as bar:
            for step in range(len(results), self.layer_count):
                result, state = run_step(step, state)
                results.append(result)
                is_writable = is_writable and self._write_checkpoint(step, result, state)
                bar.update(step + 1, "")
        return results

    def _read_checkpoint(self) -> tuple[list[Arrays], Arrays] | None:
        def read_file(name: str) -> Any:
            return serialization.msgpack_restore((self.directory / name).read_bytes())

        with contextlib.suppress(OSError, ValueError):  # msgpack raises ValueError for a truncated file
            names = list_names(self.directory)
            for step in reversed(range(self.layer_count)):
                if f"state-{step}" in names:
                    return [read_file(f"result-{x}") for x in range(step + 1)], read_file(f"state-{step}")
        return None

    def _write_checkpoint(self, step: int, result: Arrays, state: Arrays) -> bool:
        """Whether the write succeeded."""
        files = {f"result-{step}": result, f"state-{step}": state if step + 1 < self.layer_count else {}}
        try:
            with stage_directory(self.directory, f"state-{step}") as staging:
                for name, arrays in files.items():
                    (staging / name).write_bytes(serialization.msgpack_serialize(jax.device_get(arrays)))
            delete_path(self.directory / f"state-{step - 1}")
        except OSError as error:
            logger.warning(f"{self.title}: continuing without checkpoints ({error})")
            return False
        return True
