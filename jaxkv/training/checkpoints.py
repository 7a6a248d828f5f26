"""A run's Orbax checkpoints, with a fallback past damaged ones.

A checkpoint is written under a temporary name with its files' checksums, flushed, and renamed. A drive can
still lose or corrupt files afterward, so the previous checkpoint is kept too. An I/O error is never taken
for damage: it stops the run, and nothing is deleted.

Orbax is slow to import and a short run saves nothing, so it is imported only where it is used.
"""

import contextlib
import secrets
import textwrap
from pathlib import Path

import jax

from jaxkv.errors import JaxkvError
from jaxkv.reporting.logs import logger
from jaxkv.storage.filesystem import delete_path, flush_directory, flush_files, list_files, list_names
from jaxkv.storage.hashing import hash_file
from jaxkv.storage.io_errors import read_unless_damaged, report_io_errors
from jaxkv.storage.records import read_record, write_record
from jaxkv.training.collectives import all_reduce_max, wait_for_all_processes
from jaxkv.training.orbax_logging import hide_orbax_tracebacks
from jaxkv.training.step import TrainState

_CHECKSUMS_FILE, _ITEM_NAME, _STAGING_SUFFIX = "checksums.json", "state", ".partial"
_SIZES_FILE = "sizes.json"  # earlier releases stored this in place of checksums
_MAX_TO_KEEP = 2


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.latest_step = 0  # the step that this process last saved or restored, or 0 if there is none
        self._is_primary = jax.process_index() == 0

    def list_steps(self) -> list[int]:
        return sorted(int(name) for name in list_names(self.directory) if name.isdecimal())

    def restore(self, abstract_state: TrainState) -> TrainState | None:
        """The newest undamaged state, sharded as `abstract_state` is, whichever devices saved it."""
        for step in reversed(self.list_steps()):
            path = self.directory / str(step)
            try:
                state = self._read_checkpoint(path, abstract_state)
            except JaxkvError as error:
                logger.info(f"the checkpoint {path} {error}: falling back to the previous one, or to step 0")
            else:
                self.latest_step = step
                return state
        return None

    def save(self, step: int, state: TrainState) -> None:
        import orbax.checkpoint as ocp

        hide_orbax_tracebacks()
        # A unique name, since the threads of a failed save in this process may still be writing.
        (nonce,) = all_reduce_max(secrets.randbits(32))
        staging = self.directory / f"{step}.{int(nonce):x}{_STAGING_SUFFIX}"
        with report_io_errors("write the checkpoint", self.directory / str(step)):
            try:
                if self._is_primary:
                    self._delete_unfinished_checkpoints()
                    staging.mkdir(parents=True)
                wait_for_all_processes()
                with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
                    checkpointer.save(staging / _ITEM_NAME, state._asdict())
                if self._is_primary:
                    self._commit(staging, step)
            except Exception:
                with contextlib.suppress(OSError):
                    self._delete_unfinished_checkpoints()
                raise
        self.latest_step = step
        wait_for_all_processes()

    def _commit(self, staging: Path, step: int) -> None:
        flush_files(staging)
        checksums = {path.relative_to(staging).as_posix(): hash_file(path) for path in list_files(staging)}
        write_record(staging / _CHECKSUMS_FILE, checksums)
        for damaged_step in self.list_steps():
            if damaged_step > self.latest_step:  # `restore` skipped it
                delete_path(self.directory / str(damaged_step))
        staging.rename(self.directory / str(step))
        self.latest_step = step
        flush_directory(self.directory)
        for old_step in self.list_steps()[:-_MAX_TO_KEEP]:
            delete_path(self.directory / str(old_step))

    def _delete_unfinished_checkpoints(self) -> None:
        for name in list_names(self.directory):
            if name.endswith(_STAGING_SUFFIX) or ".orbax-checkpoint-tmp" in name:
                delete_path(self.directory / name)

    def _read_checkpoint(self, path: Path, abstract_state: TrainState) -> TrainState:
        """Raises `JaxkvError`, with the predicate of a sentence about the checkpoint, if it is damaged."""
        damage = None
        if self._is_primary:
            with report_io_errors("read the checkpoint", path):
                damage = _find_damage(path)
        if all_reduce_max(damage is not None)[0]:
            raise JaxkvError(damage or "is damaged")
        with report_io_errors("read the checkpoint", path):
            has_checksums = _CHECKSUMS_FILE in list_names(path)
        try:
            return read_unless_damaged(path, lambda: _read_state(path, abstract_state))
        except JaxkvError as error:
            if has_checksums:
                raise OSError(f"the checkpoint {path} is intact, but {error}") from None
            raise


def _find_damage(directory: Path) -> str | None:
    files = {path.relative_to(directory).as_posix(): path for path in list_files(directory)}
    has_checksums = _CHECKSUMS_FILE in files
    try:
        expected = read_record(directory / (_CHECKSUMS_FILE if has_checksums else _SIZES_FILE))
    except JaxkvError:
        return "has a damaged list of files"
    if expected is None:  # earlier releases wrote the list after the checkpoint, and had no `_ITEM_NAME`
        return f"lacks {_CHECKSUMS_FILE}" if _ITEM_NAME in list_names(directory) or not files else None
    for name, value in expected.items():
        if name not in files:
            return f"lacks {name}"
        if value != (hash_file(files[name]) if has_checksums else files[name].stat().st_size):
            return f"has a corrupt or truncated {name}"
    return None


def _read_state(path: Path, abstract_state: TrainState) -> TrainState:
    import orbax.checkpoint as ocp

    hide_orbax_tracebacks()
    # Earlier releases stored the state directly in the step's directory.
    item_path = path / _ITEM_NAME if _ITEM_NAME in list_names(path) else path
    try:
        return TrainState(**ocp.StandardCheckpointer().restore(item_path, abstract_state._asdict()))
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:  # Orbax raises many types, including plain Exception
        raise JaxkvError(f"cannot be read ({textwrap.shorten(str(error), 200)})") from error
