"""The training step and the validation step, as pure functions of pytrees."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxkv.checkpoints.weight_fusion import fuse_weights
from jaxkv.config.training import TrainConfig
from jaxkv.layers.initialization import EMBEDDING_TABLES
from jaxkv.model import Decoder, Variables
from jaxkv.ops.losses import compute_cross_entropy
from jaxkv.runtime.sharding import get_replicated_sharding
from jaxkv.training import lm_head
from jaxkv.training.optimizer import Params, PyTree, create_optimizer, get_learning_rate

# The maximum number of logits per device at a time. A large vocabulary's would exceed all other activations.
MAX_LOGITS = 2**25
# Each chunk of logits adds to the whole gradient of the LM head, so an accelerator uses larger chunks
# unless `remat` shows that memory is scarce.
_ACCELERATOR_LOGITS_FACTOR = 8


class TrainState(NamedTuple):
    """The field names are part of the checkpoint format."""

    params: Params  # float32, whatever the precision of matmuls
    optimizer: PyTree


class Batch(NamedTuple):
    """The sequences of one step, in microbatches. A microbatch alone lacks the first axis."""

    tokens: Int[Array, "microbatches batch n+1"]
    loss_mask: Bool[Array, "microbatches batch n"]  # whether each token after the first is a target


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The loss is next-token cross-entropy or, with a `teacher`, the KL divergence from its predictions."""

    model: Decoder
    train: TrainConfig
    teacher: Decoder | None = None
    device_count: int = 1  # that a batch is sharded over
    # These two apply only on an accelerator.
    fuses_weights: bool = False  # one matmul for QKV, and one for gate and up
    rounds_logits: bool = False  # to bfloat16, if that is the model's dtype

    def run_steps(
        self, state: TrainState, batches: Batch, step_count: Array, teacher: Variables | None
    ) -> tuple[TrainState, Float[Array, "steps 3"]]:
        """Run `step_count` steps in one on-device loop. `batches` stacks at least that many batches."""

        def run_iteration(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, metrics = self.run_step(carry[0], jax.tree.map(lambda x: x[index], batches), teacher)
            return state, carry[1].at[index].set(metrics)

        metrics = jnp.zeros((len(batches.tokens), 3))
        return lax.fori_loop(0, step_count, run_iteration, (state, metrics))

    def run_step(
        self, state: TrainState, batch: Batch, teacher: Variables | None
    ) -> tuple[TrainState, Float[Array, "3"]]:
        """The next state, and the step's loss, gradient norm and learning rate."""
        scale = 1 / jnp.maximum(batch.loss_mask.sum(), 1)
        (loss, gradients), _ = _accumulate(
            lambda microbatch: (self._compute_gradients(state.params, teacher, microbatch, scale), None),
            batch,
        )
        optimizer = create_optimizer(self.train, None if self._is_cpu else self.model.config.dtype)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        metrics = jnp.stack(
            [loss, optax.tree.norm(gradients), get_learning_rate(self.train, state.optimizer)]
        )
        return TrainState(optax.apply_updates(state.params, updates), optimizer_state), metrics

    def compute_total_loss(self, params: Params, batches: Batch) -> Float[Array, ""]:
        """The next-token cross-entropy, summed over all targets of a stack of batches."""
        microbatches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batches)
        head = lm_head.prepare_weight(self.model, params[self.model.head_weight_name])

        def compute_microbatch_loss(microbatch: Batch) -> tuple[Array, None]:
            hidden = self._compute_hidden(params, microbatch)
            chunks = self._split_into_chunks(hidden, microbatch.tokens[:, 1:], microbatch.loss_mask)
            return _accumulate(lambda chunk: (self._compute_token_loss(head, *chunk), None), chunks)[0], None

        return _accumulate(compute_microbatch_loss, microbatches)[0]

    def _compute_gradients(
        self, params: Params, teacher: Variables | None, microbatch: Batch, scale: Array
    ) -> tuple[Array, Params]:
        """Each chunk of logits is differentiated as it is computed, so none is stored or recomputed."""
        hidden, backward = jax.vjp(lambda params: self._compute_hidden(params, microbatch), params)
        targets = microbatch.tokens[:, 1:]
        if self.teacher:
            targets = self.teacher.apply(teacher, microbatch.tokens[:, :-1], method="compute_hidden")[0]
        head_name = self.model.head_weight_name
        head = lm_head.prepare_weight(self.model, params[head_name])

        def compute_loss(head: Array, hidden: Array, targets: Array, loss_weights: Array) -> Array:
            if self.teacher:
                teacher_logits = self.teacher.apply(teacher, targets, method="compute_logits")
                return self._compute_distillation_loss(head, hidden, teacher_logits, loss_weights)
            return self._compute_token_loss(head, hidden, targets, loss_weights)

        def differentiate_chunk(chunk: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            loss, (head_gradient, hidden_gradient) = jax.value_and_grad(compute_loss, (0, 1))(head, *chunk)
            return (loss, head_gradient.astype(jnp.float32)), hidden_gradient

        chunks = self._split_into_chunks(hidden, targets, microbatch.loss_mask * scale)
        (loss, head_gradient), hidden_gradient = _accumulate(differentiate_chunk, chunks)
        batch_size, length, hidden_size = hidden.shape
        (gradients,) = backward(
            hidden_gradient.swapaxes(0, 1).reshape(batch_size, -1, hidden_size)[:, :length]
        )
        return loss, gradients | {head_name: gradients[head_name] + head_gradient[: len(params[head_name])]}

    @property
    def _is_cpu(self) -> bool:
        return self.model.backend.is_cpu

    def _compute_hidden(self, params: Params, microbatch: Batch) -> Float[Array, "batch n hidden"]:
        variables = {"params": jax.tree.map(lambda x: x, params)}  # a copy of the dictionaries
        if self.fuses_weights and not self._is_cpu:
            fuse_weights(self.model.config, variables)
        if mesh := self.model.backend.mesh:
            # An embedding sharded by channel would shard the activations so too, unlike a kernel's operands.
            embeddings = {
                name: x for name, x in params.items() if name in EMBEDDING_TABLES and name != "head"
            }
            variables["params"] |= lax.with_sharding_constraint(embeddings, get_replicated_sharding(mesh))
        return self.model.apply(variables, microbatch.tokens[:, :-1], method="compute_hidden")[0]

    def _compute_token_loss(self, head: Array, hidden: Array, targets: Array, loss_weights: Array) -> Array:
        logits = lm_head.compute_padded_logits(self.model, head, hidden, self.rounds_logits)
        return (compute_cross_entropy(logits, targets) * loss_weights).sum()

    def _compute_distillation_loss(
        self, head: Array, hidden: Array, teacher_logits: Array, loss_weights: Array
    ) -> Array:
        logits = lm_head.compute_padded_logits(self.model, head, hidden, self.rounds_logits)
        # If the vocabularies are padded differently, the student's extra tokens have target probability 0.
        vocab_size = self.model.config.vocab_size
        teacher = jax.nn.log_softmax(teacher_logits[..., :vocab_size])
        student = jax.nn.log_softmax(logits[..., :vocab_size])[..., : teacher.shape[-1]]
        return ((jnp.exp(teacher) * (teacher - student)).sum(-1) * loss_weights).sum()

    def _split_into_chunks(self, *arrays: Array) -> tuple[Array, ...]:
        """Reshape [batch, n, ...] to zero-padded [chunks, batch, n / chunks, ...], to bound the logits."""
        batch_size, length = arrays[0].shape[:2]
        max_logits = MAX_LOGITS * (1 if self._is_cpu or self.model.remat else _ACCELERATOR_LOGITS_FACTOR)
        logit_count = batch_size * length * self.model.config.vocab_size
        chunk_count = min(length, -(-logit_count // (max_logits * self.device_count)))

        def split_array(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, -length % chunk_count)] + [(0, 0)] * (x.ndim - 2))
            return x.reshape(batch_size, chunk_count, -1, *x.shape[2:]).swapaxes(0, 1)

        return tuple(map(split_array, arrays))


def _accumulate(function: Callable[[PyTree], tuple[PyTree, PyTree]], items: PyTree) -> tuple[PyTree, PyTree]:
    """Map `function` over the first axis of a pytree, summing its first results and stacking its second."""
    first = jax.tree.map(lambda x: x[0], items)
    if len(jax.tree.leaves(items)[0]) == 1:
        total, output = function(first)
        return total, jax.tree.map(lambda x: x[None], output)

    def add_item(total: PyTree, item: PyTree) -> tuple[PyTree, PyTree]:
        addend, output = function(item)
        return optax.tree.add(total, addend), output

    return lax.scan(add_item, optax.tree.zeros_like(jax.eval_shape(function, first)[0]), items)
