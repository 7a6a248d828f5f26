"""`jaxkv.train`, and the cache of trained models that `jaxkv sample` uses."""

from pathlib import Path
from typing import Unpack

from jaxkv.config.mesh import MeshLike, parse_mesh
from jaxkv.config.sources import Source, expand_path
from jaxkv.config.training import TrainKwargs
from jaxkv.config.validation import TokenCount, validate_value
from jaxkv.data.reader import Data
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM
from jaxkv.storage.files import get_cache_directory
from jaxkv.storage.io_errors import report_io_errors
from jaxkv.storage.records import RUN_FILE
from jaxkv.training.job import DEFAULT_CONFIG, ConfigLike, prepare_job
from jaxkv.training.metrics import StepCallback
from jaxkv.training.resuming import find_default_directory, match_stored_run
from jaxkv.training.run import TrainResult, run_job
from jaxkv.training.tensorboard import require_tensorboard

RUNS_DIRECTORY = Path("runs")


@report_io_errors("train")
def train(
    config: ConfigLike | LM | None = None,
    data: Data | None = None,
    out: Source | None = None,
    *,
    val_data: Data | None = None,
    model: LM | Source | None = None,
    teacher: LM | Source | None = None,
    mesh: MeshLike = None,
    stop_at: int | None = None,
    progress: bool = True,
    callback: StepCallback | None = None,
    tensorboard: bool = False,
    **overrides: Unpack[TrainKwargs],
) -> TrainResult:
    """Train a model into the directory `out`. Repeating the call resumes the run, or returns its result.

    Args:
        config: A preset, a TOML file or a `ModelConfig`; `"tiny-gqa"` by default. If it is a model with
            weights, that model is fine-tuned.
        data: A text or JSON Lines file, a directory, a list of `Path`s, or any iterable of texts, of records
            with a text, or of token arrays. The built-in text by default.
        out: The output directory. By default one under `runs/` that is named for the config and the data.
        val_data: Validation data. Without it, `val_fraction` of `data` is held out.
        model: An `LM`, or what `jaxkv.load` takes, to fine-tune. `config`'s `[model]` table is ignored.
        teacher: A model to distill from: the loss becomes the KL divergence from its predictions.
        mesh: Devices along each axis, as `{"data": 2, "model": 4}`. Sequences are sharded over all of
            them, and weights and optimizer state over `model`. By default data parallelism over all
            accelerators.
        stop_at: Save and return after this step, as Ctrl-C would.
        progress: Report progress on standard error.
        callback: Called with each step's record of `metrics.jsonl`, in order, in process 0. If it raises, a
            checkpoint is saved and the exception propagates.
        tensorboard: Also write the metrics to `out/tensorboard`. This needs the `tensorboard` extra.
        overrides: Any setting of `ModelConfig` or `TrainConfig`, such as `kv_heads=2` or `steps=500`.
    """
    stop_at = validate_value("stop_at", stop_at, TokenCount | None)
    mesh = None if mesh is None else parse_mesh(mesh)
    if callback is not None and not callable(callback):
        raise JaxkvError(f"callback must be a function of one step's metrics, not {callback!r}")
    if validate_value("tensorboard", tensorboard, bool):
        require_tensorboard()
    job = prepare_job(config, data, val_data=val_data, model=model, teacher=teacher, **overrides)
    if out is None:
        job, directory = find_default_directory(job, RUNS_DIRECTORY)
    else:
        directory = expand_path(out)
        job = match_stored_run(job, directory / RUN_FILE)
    return run_job(job, directory, mesh, stop_at, progress, callback, tensorboard)


@report_io_errors("train")
def get_or_train_model(
    config: ConfigLike = DEFAULT_CONFIG, data: Data | None = None, **overrides: Unpack[TrainKwargs]
) -> Path:
    """The directory of this model in jaxkv's cache. It is trained only if the data or the config is new."""
    job = prepare_job(config, data, **overrides)
    return run_job(*find_default_directory(job, get_cache_directory() / "models")).folder
