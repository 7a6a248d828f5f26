"""Refits the converted model by least squares, layer by layer, to match the original's residual stream.

Each layer's output and down matrices are fitted on the converted model's own activations, with the
original's residual stream as the target. Each layer therefore also corrects the error of earlier layers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve
from jaxtyping import Float

from jaxkv.config.model import ModelConfig
from jaxkv.conversion.dataset import Sequences
from jaxkv.conversion.layer_checkpoints import Arrays, LayerPass
from jaxkv.conversion.layer_hook import Activations, LayerHook, Residual, Weights, apply_layer, embed_tokens
from jaxkv.ops.matmul import einsum

_REFITTED_MATRICES = ("output", "down")  # those that write to the residual stream
# A sequence's first token is an attention sink, so an error there corrupts all later positions. The
# calibration sequences have too few first tokens, so a batch of one-token sequences is added. Its total
# loss weight is a fraction of that of the other batches.
_SINK_BATCH_SIZE, _SINK_LOSS_WEIGHT = 512, 0.1


class _NormalEquations(NamedTuple):
    gram: Float[Array, "inputs inputs"]  # inputs.T @ inputs
    right_side: Float[Array, "inputs hidden"]  # inputs.T @ errors


def refit_layers(
    configs: tuple[ModelConfig, ModelConfig],
    non_layer_weights: Weights,
    layer_weights: list[Weights],
    convert_layer: Callable[[int], Weights],
    sequences: Sequences,
    layer_pass: LayerPass,
) -> list[Weights]:
    """`convert_layer(index)` for each layer, with its output and down matrices refitted.

    Args:
        configs: Those of the original (teacher) and of the converted model (student).
        layer_weights: The original's.
    """
    # Half of the sink batch is sampled from all positions, and half from the first, which may be BOS.
    populations = sequences.ravel(), sequences[:, 0]
    sinks = [np.random.default_rng(0).choice(tokens, _SINK_BATCH_SIZE // 2) for tokens in populations]
    batches = [*sequences[:, None], np.concatenate(sinks)[:, None]]
    loss_weights = [1.0] * len(sequences) + [_SINK_LOSS_WEIGHT * sequences.size / _SINK_BATCH_SIZE]

    def embed_batches() -> Arrays:
        hook = LayerHook.from_config(configs[0], 0)
        residuals = [embed_tokens(hook, non_layer_weights, tokens) for tokens in batches]
        return {"teacher": residuals, "student": residuals}

    def refit_layer(index: int, residuals: Arrays) -> tuple[Weights, Arrays]:
        teacher, student = (LayerHook.from_config(config, index) for config in configs)
        teacher_results = [_run_teacher(teacher, layer_weights[index], x) for x in residuals["teacher"]]
        weights = jax.device_put(convert_layer(index))
        cached_inputs: list[dict[str, Array]] = [{} for _ in batches]
        for name in _REFITTED_MATRICES:
            output_size, input_size = weights[name].shape
            equations = _NormalEquations(
                jnp.zeros((input_size, input_size)), jnp.zeros((input_size, output_size))
            )
            for x, cached, (_, targets), loss_weight in zip(
                residuals["student"], cached_inputs, teacher_results, loss_weights, strict=True
            ):
                equations, cached[name] = _accumulate_equations(
                    student, name, equations, weights, x, cached, targets[name], loss_weight
                )
            weights[name] += _solve_correction(equations, sequences.size)
        student_inputs = zip(residuals["student"], cached_inputs, strict=True)
        return jax.device_get(weights), {
            "teacher": [output for output, _ in teacher_results],
            "student": [apply_layer(student, weights, x, cached) for x, cached in student_inputs],
        }

    return layer_pass.run_steps(embed_batches, refit_layer)


def _get_residual_targets(
    hook: LayerHook, output: Residual, activations: dict[str, Activations]
) -> dict[str, Residual]:
    """For each refitted matrix, the last activation that depends on its output through addition alone.

    It is in the units of that matrix's output.
    """
    config = hook.config
    if config.post_norms:
        return {name: activations[name].outputs for name in _REFITTED_MATRICES}
    if config.norm_position == "residual":
        targets = activations["attention_norm"].inputs, activations["mlp_norm"].inputs
    elif config.parallel_residual:
        targets = output, output
    else:
        targets = activations["up" if config.norm_position == "none" else "mlp_norm"].inputs, output
    return {
        name: x / (config.residual_scale or 1) for name, x in zip(_REFITTED_MATRICES, targets, strict=True)
    }


@functools.partial(jax.jit, static_argnums=0)
def _run_teacher(hook: LayerHook, weights: Weights, x: Residual) -> tuple[Residual, dict[str, Residual]]:
    output, activations = hook.run_layer(weights, x)
    return output, _get_residual_targets(hook, output, activations)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _accumulate_equations(
    hook: LayerHook,
    name: str,
    equations: _NormalEquations,
    weights: Weights,
    x: Residual,
    cached_inputs: dict[str, Array],
    target: Residual,
    loss_weight: float,
) -> tuple[_NormalEquations, Array]:
    """Add one batch to the normal equations of the matrix `name`. Also returns that matrix's inputs."""
    config = hook.config
    output, activations = hook.run_layer(weights, x, cached_inputs)
    inputs, actual = activations[name].inputs, _get_residual_targets(hook, output, activations)[name]
    # A norm reads the residual stream next, so errors are measured relative to the stream's magnitude.
    scale = jnp.sqrt(loss_weight / ((target**2 + actual**2).mean(-1, keepdims=True) + config.norm_eps))
    features, errors = (
        (array * scale).reshape(scale.size, -1).astype(config.dtype) for array in (inputs, target - actual)
    )
    gram, right_side = (einsum("it,tj->ij", features.T, array) for array in (features, errors))
    equations = _NormalEquations(equations.gram + gram, equations.right_side + right_side)
    return equations, inputs.astype(config.dtype)


@jax.jit
def _solve_correction(equations: _NormalEquations, token_count: int) -> Float[Array, "hidden inputs"]:
    """Ridge regression toward the current weights, whose prior is worth one token per input channel."""
    ridge = (jnp.trace(equations.gram) / token_count + 1e-20) * jnp.eye(len(equations.gram))
    with jax.default_matmul_precision("highest"):
        return solve(equations.gram + ridge, equations.right_side, assume_a="pos").T
