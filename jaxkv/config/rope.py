"""The frequencies of rotary position embeddings (RoPE)."""

import dataclasses
import functools
import math

import numpy as np

from jaxkv.config.layer_spec import RopeConfig


@functools.cache
def compute_frequencies(rope: RopeConfig, head_dim: int) -> np.ndarray:
    """Radians per token for each rotated pair of channels."""
    if rope.scaling == "proportional":  # every pair has the frequency of a full rotation, or else 0
        full = compute_frequencies(dataclasses.replace(rope, scaling="linear", fraction=1.0), head_dim)
        return full * (np.arange(len(full)) < rope.fraction * head_dim // 2)
    channels = int(head_dim * rope.fraction)
    pairs = np.arange(0, channels, 2) / 2
    unscaled = rope.theta ** (-2 * pairs / channels)
    if rope.short_factors:  # in a `LayerSpec`, these are the selected factors
        return (unscaled / rope.short_factors).astype(np.float32)
    context = rope.original_context or 0
    interpolation: np.ndarray | float  # 0 keeps a frequency, 1 divides it by the whole factor
    if rope.scaling == "llama3":
        turns = context * unscaled / (2 * math.pi)
        interpolation = (rope.fast_turns - turns) / max(rope.fast_turns - rope.slow_turns, 1e-9)
    elif rope.scaling == "yarn":
        first, last = (
            channels * math.log(context / (2 * math.pi * turns), rope.theta) / 2
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.whole_channels:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, channels - 1)
        interpolation = (pairs - first) / (last - first or 1e-3)
    else:
        interpolation = float(rope.scaling == "linear")
    interpolation = np.clip(interpolation, 0, 1)
    return (unscaled * (1 - interpolation + interpolation / rope.factor)).astype(np.float32)
