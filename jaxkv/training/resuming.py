"""Matches a job with a run that another device or release started, under its defaults."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from jaxkv.config.generation import Settings
from jaxkv.config.validation import Table, to_table
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM
from jaxkv.loading import load
from jaxkv.storage.filesystem import list_names, path_exists
from jaxkv.storage.hashing import hash_json
from jaxkv.storage.records import RUN_FILE, list_differences, read_record
from jaxkv.training.job import TrainingJob

# On a GPU without bfloat16, earlier releases trained a bfloat16 checkpoint as float16, which changes these
# identity fields.
_LOAD_DTYPE_FIELDS = {"dtype", "starting model", "teacher"}


def match_stored_run(job: TrainingJob, record_path: Path) -> TrainingJob:
    """`job`, with each dtype that the user left unset taken from the identity stored at `record_path`."""
    stored = read_record(record_path) or {}
    if "precision" in job.unset_dtypes and stored.get("precision") in ("float32", "bfloat16"):
        train = dataclasses.replace(job.train, precision=stored["precision"])
        # A copy of `job` computes its identity again, which hashes the base model's weights.
        job = job if train == job.train else dataclasses.replace(job, train=train)
    if stored.get("generation") == hash_json(to_table(defaults := _drop_later_settings(job.base_defaults))):
        job = job if defaults == job.base_defaults else dataclasses.replace(job, base_defaults=defaults)
    if set() < _find_changed_keys(job, stored) <= _LOAD_DTYPE_FIELDS:
        reloaded = _reload_in_float16(job)
        if not _find_changed_keys(reloaded, stored):
            return reloaded
    return job


def find_default_directory(
    job: TrainingJob,
    parent: Path,
    record_name: str = RUN_FILE,
    get_name: Callable[[TrainingJob], str] = lambda job: job.directory_name,
) -> tuple[TrainingJob, Path]:
    """The job to run and its directory in `parent`. A run with this device's defaults is preferred.

    Args:
        get_name: A directory's name: a prefix, a hyphen, and a hash of the job's identity.
    """
    directory = parent / get_name(job)
    if not path_exists(directory / record_name):
        for sibling in list_sibling_directories(directory):
            with contextlib.suppress(JaxkvError, PermissionError):  # the record belongs to another run
                matched = match_stored_run(job, sibling / record_name)
                if get_name(matched) == sibling.name:
                    return matched, sibling
    return job, directory


def list_sibling_directories(directory: Path) -> list[Path]:
    """The default directories whose names differ from that of `directory` at most in their hash."""
    parent, prefix = directory.parent, directory.name.rpartition("-")[0]
    return [parent / name for name in list_names(parent) if name.rpartition("-")[0] == prefix]


def _drop_later_settings(defaults: Settings) -> Settings:
    """The part of a generation_config.json that release 0.1.0 read, and hashed into a run's identity."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_ids")
    return Settings(**{name: getattr(defaults, name) for name in names})


def _find_changed_keys(job: TrainingJob, stored: Table) -> set[str]:
    """A comparison's record has more keys than a job's identity, and those are ignored."""
    return job.identity.keys() & list_differences(job.identity, stored)


def _reload_in_float16(job: TrainingJob) -> TrainingJob:
    """`job`, with each bfloat16 checkpoint in float16."""
    changes: Table = {
        field: source if isinstance(source, LM) else load(source, dtype="float16")
        for field, source in job.checkpoint_sources.items()
        if getattr(job, field).config.dtype == "bfloat16"
    }
    if "base_model" in changes and "dtype" in job.unset_dtypes:
        changes["config"] = job.config.replace(dtype=changes["base_model"].config.dtype)
    return dataclasses.replace(job, **changes) if changes else job
