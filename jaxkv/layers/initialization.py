"""The distribution of each weight before training."""

from typing import NamedTuple

from jaxkv.config.model import ModelConfig

EMBEDDING_TABLES = ("embedding", "positions", "head", "per_layer_embedding")


class Normal(NamedTuple):
    mean: float
    standard_deviation: float


# The norm has no offset in any config.
# The rate and the time step's offset give the heads different decay times, with a median of about 20 tokens.
_DELTANET_VECTORS = {
    "deltanet_norm": Normal(1.0, 0.0),
    "deltanet_log_rate": Normal(0.0, 1.0),
    "deltanet_step_offset": Normal(-3.0, 0.0),
}


def get_initial_distribution(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Normal:
    """For the weight `name`, such as "query" or "layer_0.query". Biases and norms are constants."""
    kind = name.rpartition(".")[2]
    if kind == "output_scale" and config.output_scale:
        return Normal(1.0, 0.0)
    if len(shape) == 1:
        return _DELTANET_VECTORS.get(
            kind, Normal(float(kind.endswith("norm") and not config.norm_offset), 0.0)
        )
    if kind in EMBEDDING_TABLES:
        return Normal(0.0, 0.02 if config.tie_embeddings or kind == "head" else 0.2)
    # A matrix that adds to the residual stream shares that stream's variance with all the others.
    residual_branch_count = 2 * config.num_layers if kind in ("output", "deltanet_output", "down") else 1
    return Normal(0.0, 0.5 * (shape[1] * residual_branch_count) ** -0.5)
