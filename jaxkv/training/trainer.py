"""A job's state on the devices, and the compiled steps that advance and validate it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxkv.checkpoints.weights import get_variable_shapes, get_weight_shapes
from jaxkv.config.model import ModelConfig
from jaxkv.kernels.registry import available
from jaxkv.kernels.selection import select_kernels
from jaxkv.kernels.workload import Workload
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import Backend
from jaxkv.training.collectives import gather_to_host
from jaxkv.training.job import TrainingJob
from jaxkv.training.memory_fitting import MemoryPlan, compile_and_measure, estimate_activation_bytes, fit_step
from jaxkv.training.metrics import StepMetrics
from jaxkv.training.optimizer import PyTree, create_optimizer, initialize_weight
from jaxkv.training.sharding import TrainingSharding
from jaxkv.training.step import Batch, TrainState, TrainStep

_MAX_STEPS_PER_CALL, _MAX_TOKENS_PER_CALL = 64, 2**22


class Trainer:
    """Call `initialize`, or set `state` and `step` from a checkpoint; then `run_steps`."""

    state: TrainState
    _compiled_steps: jax.stages.Compiled | None
    _compiled_loss: jax.stages.Compiled | None

    def __init__(self, job: TrainingJob, sharding: TrainingSharding) -> None:
        self.job, self.sharding, self.step = job, sharding, 0
        train, teacher = job.train, job.teacher
        config = job.config.replace(dtype=train.precision)
        # The seed reaches a step only through its arguments, so all seeds can share one program.
        self._train_step = TrainStep(
            self._create_decoder(config),
            dataclasses.replace(train, seed=0),
            self._create_decoder(teacher.config) if teacher else None,
            sharding.mesh.size,
            fuses_weights=sharding.mesh.shape["model"] == 1,  # a model axis shards each matrix separately
            # A pretrained model's logits can be near -100, as GPT-2's are, where bfloat16's spacing is 0.5.
            rounds_logits=not (job.base_model or teacher),
        )
        self._validation_step = dataclasses.replace(
            self._train_step, model=self._create_decoder(job.config), rounds_logits=False
        )
        self.abstract_state = describe_state(self._train_step, sharding)
        self._abstract_teacher = teacher and sharding.describe_weights(teacher.variables)
        self._max_steps_per_call = int(
            np.clip(_MAX_TOKENS_PER_CALL // (train.batch * job.corpus.train.context), 1, _MAX_STEPS_PER_CALL)
        )
        batches = self._describe_batches(self._max_steps_per_call, train.accumulate)
        self.memory_plan, self.memory_usage = fit_step(
            self._compile_plan,
            MemoryPlan(train.accumulate, train.remat),
            math.ceil(train.batch / sharding.mesh.size),
            resident_bytes=_count_device_bytes((self.abstract_state, self._abstract_teacher, batches)),
            gradient_bytes=_count_device_bytes(self.abstract_state.params),
            activation_bytes=estimate_activation_bytes(config, job.corpus.train.context),
        )
        self._teacher = teacher and jax.tree.map(
            lambda x: sharding.shard_weight(np.asarray(x)), teacher.variables
        )

    def initialize(self) -> None:
        job, shard_weight = self.job, self.sharding.shard_weight
        if job.base_model:
            # Copied, since a step donates its weights and the caller's model must still work.
            params = jax.tree.map(
                lambda x: shard_weight(np.array(x, np.float32)),
                job.base_model.get_stored_variables()["params"],
            )
        else:
            weights = {
                name: shard_weight(initialize_weight(job.config, job.train.seed, name, shape))
                for name, shape in get_weight_shapes(job.config).items()
            }
            params = traverse_util.unflatten_dict(weights, sep=".")
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state.optimizer)
        self.state = TrainState(
            params, jax.jit(create_optimizer(job.train).init, out_shardings=shardings)(params)
        )

    def run_steps(self, step_count: int) -> list[StepMetrics]:
        """Run up to `step_count` steps in one call to the devices, and return the metrics of each."""
        assert self._compiled_steps is not None
        train, dataset = self.job.train, self.job.corpus.train
        step_count = min(step_count, self._max_steps_per_call)
        tokens, loss_mask = dataset.get_shuffled(
            self.step * train.batch, step_count * train.batch, train.seed
        )
        batches = self._shard_batches(tokens, loss_mask, self._max_steps_per_call)
        self.state, metrics = self._compiled_steps(self.state, batches, np.int32(step_count), self._teacher)
        first_step, self.step = self.step + 1, self.step + step_count
        token_counts = loss_mask.reshape(step_count, -1).sum(1).tolist()
        return [
            StepMetrics(
                step=first_step + i, tokens=token_counts[i], loss=loss, gradient_norm=norm, learning_rate=rate
            )
            for i, (loss, norm, rate) in enumerate(np.asarray(metrics)[:step_count].tolist())
        ]

    def validate(self, max_sequences: int) -> float:
        """The mean next-token loss on validation sequences, in the dtype that the model is saved in."""
        assert self._compiled_loss is not None
        train, dataset = self.job.train, self.job.corpus.val
        indices, losses, token_count = dataset.get_evenly_spaced_indices(max_sequences), [], 0
        for start in range(0, len(indices), train.batch):
            tokens, loss_mask = dataset.get_batch(indices[start : start + train.batch])
            losses.append(self._compiled_loss(self.state.params, self._shard_batches(tokens, loss_mask, 1)))
            token_count += int(loss_mask.sum())
        return float(np.sum(jax.device_get(losses), dtype=np.float64) / token_count)

    def gather_variables(self) -> Variables:
        """The weights on the host, in the model's dtype."""
        dtype = jnp.dtype(self.job.config.dtype)
        return {"params": jax.tree.map(lambda x: gather_to_host(x).astype(dtype), self.state.params)}

    def _shard_batches(self, tokens: np.ndarray, loss_mask: np.ndarray, step_count: int) -> Batch:
        batch_size, microbatch_count = self.job.train.batch, self.memory_plan.accumulate
        return self.sharding.shard_batches(tokens, loss_mask, step_count, batch_size, microbatch_count)

    def _describe_batches(self, step_count: int, microbatch_count: int) -> PyTree:
        context = self.job.corpus.train.context
        return self.sharding.describe_batches(context, step_count, self.job.train.batch, microbatch_count)

    def _create_decoder(self, config: ModelConfig) -> Decoder:
        """A kernel that `attention` names is required for training, and optional for other models."""
        attention, train = self.job.train.attention, self.job.train
        is_optional = config != self.job.config.replace(dtype=train.precision)
        if is_optional and attention != "auto" and attention not in available(Backend(), config):
            attention = "xla"
        kernels = select_kernels(attention, Workload.for_training(config), self.sharding.mesh)
        return Decoder(config, Backend(mesh=self.sharding.kernel_mesh if kernels else None, kernels=kernels))

    def _compile_plan(self, plan: MemoryPlan, max_temporary_bytes: float) -> float:
        """The temporary bytes of a step or of validation, whichever takes more. Keeps both executables."""
        train_step, validation_step = (
            dataclasses.replace(x, model=dataclasses.replace(x.model, remat=plan.remat))
            for x in (self._train_step, self._validation_step)
        )
        batch, validation_batch = (
            self._describe_batches(steps, plan.accumulate) for steps in (self._max_steps_per_call, 1)
        )
        self._compiled_steps, step_bytes = compile_and_measure(
            jit_steps(train_step, self.sharding).lower(
                self.abstract_state, batch, np.int32(1), self._abstract_teacher
            )
        )
        if step_bytes > max_temporary_bytes:
            return step_bytes
        self._compiled_loss, validation_bytes = compile_and_measure(
            _jit_total_loss(validation_step).lower(self.abstract_state.params, validation_batch)
        )
        return max(step_bytes, validation_bytes)


def describe_state(train_step: TrainStep, sharding: TrainingSharding) -> TrainState:
    """The state's shapes, dtypes and shardings, with nothing allocated."""
    params = get_variable_shapes(train_step.model.config)["params"]
    state = TrainState(params, jax.eval_shape(create_optimizer(train_step.train).init, params))
    return sharding.describe_weights(state)


@functools.lru_cache(maxsize=8)
def jit_steps(train_step: TrainStep, sharding: TrainingSharding) -> jax.stages.Wrapped:
    shardings = jax.tree.map(lambda x: x.sharding, describe_state(train_step, sharding))
    return jax.jit(train_step.run_steps, donate_argnums=0, out_shardings=(shardings, sharding.replicated))


@functools.lru_cache(maxsize=8)
def _jit_total_loss(train_step: TrainStep) -> jax.stages.Wrapped:
    return jax.jit(train_step.compute_total_loss)


def _count_device_bytes(shapes: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
