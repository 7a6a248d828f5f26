"""Runs a job in an output directory: resuming, the training loop, validation, checkpoints and the result."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import jax

from jaxkv.checkpoints.model_directory import open_model_directory, write_model_directory
from jaxkv.config.load_options import LoadKwargs
from jaxkv.config.mesh import MeshLike
from jaxkv.config.units import format_bytes
from jaxkv.errors import DivergenceError, JaxkvError
from jaxkv.lm import LM
from jaxkv.loading import load
from jaxkv.reporting.logs import logger
from jaxkv.reporting.progress import ProgressBar
from jaxkv.runtime.devices import get_device_name, get_platform
from jaxkv.sizer.devices import get_peak_flops
from jaxkv.storage import records
from jaxkv.storage.filesystem import flush_files, path_exists
from jaxkv.storage.io_errors import read_unless_damaged
from jaxkv.storage.locks import lock_directory
from jaxkv.training import metrics
from jaxkv.training.checkpoints import CheckpointStore
from jaxkv.training.collectives import all_reduce_max, wait_for_all_processes
from jaxkv.training.job import TrainingJob
from jaxkv.training.metrics import MetricsWriter, StepCallback, StepMetrics
from jaxkv.training.sharding import TrainingSharding
from jaxkv.training.signals import defer_signals
from jaxkv.training.tensorboard import TENSORBOARD_DIRECTORY, open_tensorboard
from jaxkv.training.trainer import Trainer
from jaxkv.training.utilization import count_training_flops

RESULT_FILE, CHECKPOINT_DIRECTORY = "result.json", "checkpoints"
_SECONDS_PER_CALL = 0.5  # the host synchronizes with the devices, and handles Ctrl-C, about this often
_SAVE_INTERVAL_SECONDS = 120
_MAX_SAVE_OVERHEAD = 0.1  # as a fraction of the run's time
_STEPS_PER_VALIDATION_BATCH = 8  # limits intermediate validation to about 5% of the run's time
# An accelerator validates a float32 model about this many times slower than a bfloat16 one.
_FLOAT32_SLOWDOWN = 8
_MIN_VALIDATION_TOKENS = 2**14


@dataclasses.dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The output directory, which `jaxkv.load` reads."""
    val_loss: float
    """The mean next-token cross-entropy on the validation set, in nats."""
    parameters: int
    steps: int
    """The number of completed steps."""
    epochs: float
    finished: bool
    """False if the run stopped early and can be resumed."""

    def load(self, **options: Unpack[LoadKwargs]) -> LM:
        """Load the trained model, with the options of `jaxkv.load`."""
        return load(self.folder, **options)

    def metrics(self) -> list[StepMetrics]:
        """The records of `metrics.jsonl`, one per step."""
        return metrics.read_metrics(self.folder)


def run_job(
    job: TrainingJob,
    directory: Path,
    mesh: MeshLike = None,
    stop_at: int | None = None,
    progress: bool = True,
    callback: StepCallback | None = None,
    tensorboard: bool = False,
) -> TrainResult:
    """Train, resume, or return the stored result. In a multi-process run, only process 0 writes."""
    sharding, is_primary = TrainingSharding.create(mesh), jax.process_index() == 0
    progress, tensorboard = progress and is_primary, tensorboard and is_primary
    records.check_identity(directory / records.RUN_FILE, job.identity)
    # A finished run is reused without its lock, since its directory may be read-only.
    if jax.process_count() == 1 and not tensorboard and (result := _read_result(directory, quiet=True)):
        return result
    with lock_directory(directory) if is_primary else contextlib.nullcontext():
        records.check_identity(directory / records.RUN_FILE, job.identity)
        result = _read_result(directory)
        wait_for_all_processes()  # every process has read the directory before process 0 writes to it
        if result:
            if tensorboard and not path_exists(directory / TENSORBOARD_DIRECTORY):
                with open_tensorboard(directory):
                    pass
            return result
        if progress:
            steps, device = job.train.steps, get_device_name(sharding.mesh.size)
            logger.info(
                f"training {job.name} ({job.config.parameters:,} parameters) for {steps:,} steps, "
                f"{job.count_epochs(steps):,.2f} epochs, in {job.train.precision} on {device}"
            )
        trainer = Trainer(job, sharding)
        if progress and trainer.memory_plan != (job.train.accumulate, job.train.remat):
            accumulate, remat = trainer.memory_plan
            logger.info(
                f"to fit the device's memory, using accumulate={accumulate}{' and remat' * remat}: "
                f"a step takes {format_bytes(int(trainer.memory_usage.total_bytes))}"
            )
        if is_primary:
            records.write_record(directory / records.RUN_FILE, job.identity)
        return _TrainingLoop(trainer, directory, progress, callback).run(stop_at, tensorboard)


def _read_result(directory: Path, quiet: bool = False) -> TrainResult | None:
    """The result of a finished run whose model is undamaged."""
    try:
        if record := records.read_record(directory / RESULT_FILE):
            read_unless_damaged(directory, lambda: open_model_directory(directory))
            return TrainResult(directory, **record)
    except JaxkvError as error:
        if not quiet:
            logger.info(f"{error}: training again")
    return None


class _TrainingLoop:
    def __init__(
        self, trainer: Trainer, directory: Path, progress: bool, callback: StepCallback | None
    ) -> None:
        self.trainer, self.directory, self.progress, self.callback = trainer, directory, progress, callback
        self.job, self.train, self.is_primary = trainer.job, trainer.job.train, jax.process_index() == 0
        self.checkpoints = CheckpointStore(directory / CHECKPOINT_DIRECTORY)
        self.val_loss, self.next_save_time = math.nan, time.monotonic() + _SAVE_INTERVAL_SECONDS
        self.write_events: MetricsWriter | None = None

    def run(self, stop_at: int | None, tensorboard: bool) -> TrainResult:
        trainer, total_steps = self.trainer, self.train.steps
        self._restore_or_initialize()
        event_writer = open_tensorboard(self.directory) if tensorboard else contextlib.nullcontext()
        with defer_signals() as signals, event_writer as self.write_events:
            if trainer.step == total_steps:  # an earlier call failed to write the model
                self.val_loss = self._validate()
            self._train_until(min(stop_at or total_steps, total_steps), signals)
            if trainer.step < total_steps:
                self._save_checkpoint()
            with self._save_checkpoint_on_error():
                result = self._write_result()
            if not result.finished and self.progress:
                logger.info(f"saved at step {trainer.step:,} of {total_steps:,}: run it again to resume")
        return result

    def _restore_or_initialize(self) -> None:
        trainer = self.trainer
        if state := self.checkpoints.restore(trainer.abstract_state):
            trainer.state, trainer.step = state, self.checkpoints.latest_step
        else:
            trainer.initialize()
        if self.is_primary:
            metrics.truncate_metrics(self.directory, trainer.step)
        if self.progress and trainer.step:
            logger.info(f"resuming at step {trainer.step:,}")

    def _train_until(self, last_step: int, signals: list[int]) -> None:
        trainer, save_every = self.trainer, self.train.save_every
        intervals = [interval for interval in (self.train.eval_interval, save_every) if interval]
        steps_per_call, should_stop = 1, 0
        with ProgressBar("training", self.train.steps, trainer.step, self.progress) as bar:
            while trainer.step < last_step and not should_stop:
                steps_until_due = [interval - trainer.step % interval for interval in intervals]
                step_count = min(steps_per_call, last_step - trainer.step, *steps_until_due)
                step_seconds = self._run_steps(step_count, bar)
                is_overdue = time.monotonic() > self.next_save_time
                # All processes must take the same branches.
                should_stop, should_save, steps_per_call = map(
                    int, all_reduce_max(bool(signals), is_overdue, max(1, _SECONDS_PER_CALL / step_seconds))
                )
                if (
                    trainer.step % save_every == 0 if save_every else should_save
                ) and trainer.step < last_step:
                    self._save_checkpoint()

    def _run_steps(self, step_count: int, bar: ProgressBar) -> float:
        """Run and log up to `step_count` steps, and return the seconds per step."""
        start_time = time.perf_counter()
        history = self.trainer.run_steps(step_count)
        seconds, step = time.perf_counter() - start_time, self.trainer.step
        for record in history:
            self._require_finite(record["loss"] + record["gradient_norm"], record["step"])
        if step % self.train.eval_interval == 0 or step == self.train.steps:
            history[-1]["val_loss"] = self.val_loss = self._validate()
        if self.is_primary:
            self._report_metrics(history)
        loss = sum(record["loss"] for record in history) / len(history)
        speed = self._format_speed(sum(record["tokens"] for record in history) / seconds)
        validation = "" if math.isnan(self.val_loss) else f"  validation {self.val_loss:.3f}"
        bar.update(step, f"loss {loss:.3f}{validation}  {speed}")
        return seconds / len(history)

    def _report_metrics(self, history: list[StepMetrics]) -> None:
        metrics.append_metrics(self.directory, history)
        with self._save_checkpoint_on_error():
            if self.write_events:
                self.write_events(history)
            if self.callback:
                for record in history:
                    self.callback(record.copy())

    def _format_speed(self, tokens_per_second: float) -> str:
        job, speed = self.job, f"{tokens_per_second:,.0f} tokens/s"
        peak_flops = get_peak_flops(get_device_name(), str(self.train.precision))
        if peak_flops is None:
            return speed
        teacher = job.teacher.config if job.teacher else None
        flops = tokens_per_second * count_training_flops(job.config, job.corpus.train.context, teacher)
        return f"{speed}  MFU {flops / (peak_flops * self.trainer.sharding.mesh.size):.1%}"

    def _validate(self) -> float:
        """The validation loss on `val_tokens` at the last step, and on a small sample before it."""
        train, step = self.train, self.trainer.step
        sequence_count = train.val_sequence_count
        if step < train.steps:
            batch_count = train.eval_interval // _STEPS_PER_VALIDATION_BATCH
            is_mixed_precision = self.job.config.dtype == "float32" and train.precision == "bfloat16"
            if is_mixed_precision and get_platform() != "cpu":
                min_count = _MIN_VALIDATION_TOKENS // (train.batch * self.job.corpus.val.context)
                batch_count = min(batch_count, max(min_count, batch_count // _FLOAT32_SLOWDOWN))
            sequence_count = min(sequence_count, train.batch * max(1, batch_count))
        return self._require_finite(self.trainer.validate(sequence_count), step)

    def _save_checkpoint(self) -> None:
        # A step's loss is computed before its update, so the current weights may be non-finite.
        self.val_loss = self._validate()
        if self.trainer.step != self.checkpoints.latest_step:
            start_time = time.monotonic()
            if self.is_primary:  # a resumed run does not repeat these steps
                flush_files(self.directory / metrics.METRICS_FILE)
            self.checkpoints.save(self.trainer.step, self.trainer.state)
            # A large model on a slow disk is saved less often.
            min_interval = (time.monotonic() - start_time) / _MAX_SAVE_OVERHEAD
            self.next_save_time = start_time + max(_SAVE_INTERVAL_SECONDS, min_interval)

    @contextlib.contextmanager
    def _save_checkpoint_on_error(self) -> Iterator[None]:
        """Try to keep the completed steps. One process of several cannot, since saving is collective."""
        try:
            yield
        except Exception:
            if jax.process_count() == 1 and self.trainer.step != self.checkpoints.latest_step:
                with contextlib.suppress(OSError, JaxkvError):
                    self._save_checkpoint()
            raise

    def _require_finite(self, value: float, step: int) -> float:
        if not math.isfinite(value):
            latest = self.checkpoints.latest_step
            hint = f"; --stop-at {latest} writes the model of the last finite checkpoint" if latest else ""
            raise DivergenceError(
                f"the loss is not finite at step {step:,}: "
                f"try a lower learning_rate, in a new output directory{hint}"
            )
        return value

    def _write_result(self) -> TrainResult:
        job, step, variables = self.job, self.trainer.step, self.trainer.gather_variables()
        result = TrainResult(
            self.directory,
            self.val_loss,
            job.config.parameters,
            step,
            job.count_epochs(step),
            finished=step == self.train.steps,
        )
        if self.is_primary:
            (self.directory / RESULT_FILE).unlink(missing_ok=True)  # of a damaged model
            write_model_directory(self.directory, job.config, variables, job.corpus.tokenizer, job.defaults)
            metrics.plot_loss_curve(self.directory, job.name)
            if result.finished:
                record = {name: value for name, value in vars(result).items() if name != "folder"}
                records.write_record(self.directory / RESULT_FILE, record)
        wait_for_all_processes()  # the model exists before any process returns
        return result
