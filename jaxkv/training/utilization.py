"""Model FLOPs utilization (MFU), as the PaLM paper defines it."""

import math

from jaxkv.config.cache_layout import get_recurrent_shape
from jaxkv.config.model import ModelConfig


def count_forward_flops(config: ModelConfig, context: int) -> int:
    """Matmul FLOPs per token. By convention, attention counts the scores that the causal mask hides."""
    multiply_adds = config.vocab_size * (config.embedding_size or config.hidden_size)
    multiply_adds += sum(
        math.prod(x)
        for name, x in config.get_non_layer_weight_shapes().items()
        if name.endswith("projection")
    )
    for spec in config.layer_specs:
        head_channels = spec.head_dim + (config.rope_head_dim or 0) + (config.value_head_dim or spec.head_dim)
        multiply_adds += sum(
            math.prod(x) for x in config.get_layer_weight_shapes(spec).values() if len(x) == 2
        )
        if spec.is_recurrent:  # the state is read by the key and by the query, and written once
            multiply_adds += 3 * math.prod(get_recurrent_shape(config).state_shape)
        else:
            multiply_adds += config.num_heads * head_channels * min(context, spec.window or context)
    return 2 * multiply_adds


def count_training_flops(config: ModelConfig, context: int, teacher: ModelConfig | None = None) -> int:
    """FLOPs per token. The backward pass takes twice the forward's, and recomputation does not count."""
    return 3 * count_forward_flops(config, context) + (
        count_forward_flops(teacher, context) if teacher else 0
    )
