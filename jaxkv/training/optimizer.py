"""Weight initialization, the learning rate schedule and the Optax optimizer."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv.config.model import ModelConfig
from jaxkv.config.training import TrainConfig
from jaxkv.layers.initialization import EMBEDDING_TABLES, get_initial_distribution

type PyTree = Any
type Params = dict[str, PyTree]  # the "params" collection of a model's variables

_ADAM_BETAS = 0.9, 0.99
_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_MUON_RMS = 0.2  # about that of AdamW's updates, so that one learning rate serves both


def initialize_weight(config: ModelConfig, seed: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Each weight has its own random stream, so variants of a model share the weights of equal shape."""
    mean, standard_deviation = get_initial_distribution(config, name, shape)
    if not standard_deviation:
        return np.full(shape, mean, np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return generator.standard_normal(shape, np.float32) * np.float32(standard_deviation)


def create_schedule(train: TrainConfig) -> optax.Schedule:
    """The learning rate of each step, counted from 0. It is never zero, so every step updates the weights."""
    peak = train.learning_rate
    assert peak is not None  # resolved by `TrainConfig.resolve_defaults`
    warmup = int(train.warmup * train.steps)
    decay = {
        "linear": optax.linear_schedule(peak, 0, train.steps - warmup),
        "cosine": optax.cosine_decay_schedule(peak, max(1, train.steps - warmup)),
        "none": optax.constant_schedule(peak),
    }[train.decay]
    return optax.join_schedules(
        [optax.linear_schedule(peak / (warmup + 1), peak, max(1, warmup)), decay], [warmup]
    )


def create_optimizer(train: TrainConfig, matmul_dtype: str | None = None) -> optax.GradientTransformation:
    """Muon updates only the layers' matrices, and Adam the rest. Weight decay applies to those matrices.

    If `matmul_dtype` is "bfloat16", Muon orthogonalizes in it. The state is float32 in any case.
    """
    direction = optax.scale_by_adam(*_ADAM_BETAS)
    if train.optimizer == "muon":
        direction = optax.partition(
            {"muon": _create_muon(matmul_dtype == "bfloat16"), "adam": direction}, _label_params
        )
    return optax.chain(
        optax.clip_by_global_norm(train.clip),
        direction,
        optax.add_decayed_weights(train.weight_decay, _is_layer_matrix),
        optax.scale_by_learning_rate(create_schedule(train)),
    )


def get_learning_rate(train: TrainConfig, state: PyTree) -> jax.typing.ArrayLike:
    """The learning rate of the next update of `create_optimizer(train)`."""
    return create_schedule(train)(state[-1].count)


def _label_params(params: PyTree) -> PyTree:
    return jax.tree.map(lambda is_matrix: "muon" if is_matrix else "adam", _is_layer_matrix(params))


def _is_layer_matrix(params: PyTree) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, x: x.ndim == 2 and path[-1].key not in EMBEDDING_TABLES, params
    )


def _create_muon(is_bfloat16: bool) -> optax.GradientTransformation:
    """Optax's Muon on stacks of matrices of one shape, which compiles and runs faster than one by one."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    muon = optax.contrib.scale_by_muon(
        ns_steps=0 if is_bfloat16 else _NEWTON_SCHULZ_STEPS,  # Optax iterates in the momentum's dtype
        ns_coeffs=_NEWTON_SCHULZ_COEFFICIENTS,
        beta=_MUON_MOMENTUM,
        weight_dimension_numbers=lambda stacks: dict.fromkeys(stacks, axes),
    )

    def stack_by_shape(matrices: PyTree) -> dict[str, jax.Array]:
        groups: dict[str, list[jax.Array]] = {}
        for matrix in jax.tree.leaves(matrices):
            groups.setdefault(_format_shape(matrix), []).append(matrix)
        return {name: jnp.stack(group) for name, group in groups.items()}

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        stacks, state = muon.update(stack_by_shape(gradients), state)
        if is_bfloat16:
            stacks = jax.tree.map(_orthogonalize_in_bfloat16, stacks)
        unstacked = {name: iter(stack) for name, stack in stacks.items()}
        scaled = jax.tree.map(
            lambda x: next(unstacked[_format_shape(x)]) * (_MUON_RMS * max(x.shape) ** 0.5), gradients
        )
        return scaled, state

    return optax.GradientTransformation(lambda params: muon.init(stack_by_shape(params)), update)


def _orthogonalize_in_bfloat16(stack: jax.Array) -> jax.Array:
    """Newton-Schulz iteration on matrices of Frobenius norm 1, in the dtype that Muon was designed for."""
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalize_in_bfloat16(stack.mT).mT
    linear, cubic, quintic = map(np.float32, _NEWTON_SCHULZ_COEFFICIENTS)  # not rounded to bfloat16

    def run_iteration(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        polynomial = (cubic * gram + quintic * (gram @ gram)).astype(x.dtype)
        return (linear * x + polynomial @ x).astype(x.dtype)

    result = jax.lax.fori_loop(
        0, _NEWTON_SCHULZ_STEPS, run_iteration, stack.astype(jnp.bfloat16), unroll=True
    )
    return result.astype(stack.dtype)


def _format_shape(matrix: jax.Array) -> str:
    return "x".join(map(str, matrix.shape))
