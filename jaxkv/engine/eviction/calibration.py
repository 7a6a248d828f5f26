"""Measures each head's share of a model's highest scores, once, and stores it in the cache directory."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxkv.config.code_hash import hash_class
from jaxkv.config.validation import to_table
from jaxkv.data.tokenizers import Tokenizer, get_tokenizer_fingerprint
from jaxkv.engine.calibration import create_calibration_batch
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.eviction.cached_prompt import get_head_counts
from jaxkv.engine.eviction.scorers import Scorer
from jaxkv.errors import JaxkvError
from jaxkv.model import Decoder, Variables
from jaxkv.reporting.logs import logger
from jaxkv.storage.files import get_cache_directory
from jaxkv.storage.hashing import hash_arrays, hash_json
from jaxkv.storage.records import read_record, write_record

_SEQUENCE_COUNT, _SEQUENCE_LENGTH = 2, 1024
TEXT_FRACTION = 0.2  # of the built-in text. Recall tasks take their filler from the rest
_KEPT_FRACTION = 0.25
_METHOD_VERSION = 1  # increment it when a built-in scorer or `compute_shares` changes


def load_head_shares(
    functions: CompiledFunctionCache,
    tokenizer: Tokenizer | None,
    scorer: Scorer,
    score_tokens: Callable[[np.ndarray], np.ndarray],
) -> Float[np.ndarray, " heads"]:
    """The stored shares for this model and scorer. They are measured by `score_tokens` if there are none."""
    config = functions.model.config
    length = min(_SEQUENCE_LENGTH, max(1, config.max_context * 3 // 4))
    batch = create_calibration_batch(config, tokenizer, _SEQUENCE_COUNT, length, TEXT_FRACTION)
    identity = (
        to_table(config),
        get_tokenizer_fingerprint(tokenizer),
        (_METHOD_VERSION, type(scorer).__qualname__, hash_class(type(scorer))),
        hash_arrays([batch, functions(_compute_checksums, None)]),
    )
    path = get_cache_directory() / "budgets" / f"{hash_json(identity)}.json"
    # A damaged record is measured again. So is any on several hosts, which must all make the same calls.
    with contextlib.suppress(JaxkvError, OSError, msgspec.ValidationError):
        shares = msgspec.convert((read_record(path) or {}).get("shares"), list[float])
        if len(shares) == sum(get_head_counts(config)) and jax.process_count() == 1:
            return np.array(shares)
    logger.info("calibrating each head's capacity on %d tokens, once for this model", batch.size)
    measured = compute_shares(np.stack([score_tokens(tokens) for tokens in batch]))
    with contextlib.suppress(OSError):  # the cache directory may be read-only
        write_record(path, {"shares": measured.tolist()})
    return measured


def compute_shares(scores: Float[np.ndarray, "sequences heads length"]) -> Float[np.ndarray, " heads"]:
    """The fraction of each head's tokens that is kept when all heads compete for a quarter of the slots."""
    visible_scores = np.where(scores > -np.inf, scores, np.nan)  # without tokens outside a sliding window
    thresholds = np.nanquantile(visible_scores, 1 - _KEPT_FRACTION, (1, 2), keepdims=True, method="higher")
    return (scores >= thresholds).mean((0, 2))


def _compute_checksums(model: Decoder, variables: Variables, cache: None) -> Array:
    """A checksum of each weight, computed on the device so that no weight is copied to the host."""

    def compute_checksum(weight: Array) -> Array:
        words = lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
        return (words ^ words >> 16).sum(dtype=jnp.uint32)

    return jnp.stack(jax.tree.map(compute_checksum, jax.tree.leaves(variables["params"])))
