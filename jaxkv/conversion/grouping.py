"""Partitions KV heads into the groups that will share one head."""

import numpy as np
from jaxtyping import Float, Int


def partition_heads(
    costs: Float[np.ndarray, "heads heads"], group_count: int
) -> Int[np.ndarray, "groups group_size"]:
    """Equal groups that locally minimize the sum of pairwise `costs` within groups.

    Starts from groups of adjacent heads, and applies the best swap until none lowers the sum.
    `costs` is symmetric, with a zero diagonal.
    """
    labels = np.arange(len(costs)) // (len(costs) // group_count)
    while True:
        # Entry [a, b] is the cost of head a as b's replacement in b's group.
        replacement_costs = costs @ (labels[:, None] == labels) - costs
        delta = replacement_costs - replacement_costs.diagonal()[:, None]
        delta = np.where(labels[:, None] == labels, 0, delta + delta.T)
        a, b = np.unravel_index(delta.argmin(), delta.shape)
        if delta[a, b] >= -1e-9 * np.abs(costs).sum():
            return np.argsort(labels, kind="stable").reshape(group_count, -1)
        labels[[a, b]] = labels[[b, a]]
