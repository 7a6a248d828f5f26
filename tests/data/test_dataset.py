import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv.data.dataset import SequenceDataset, permute_indices


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_indices_is_a_permutation(count, key):
    order = permute_indices(np.arange(count), count, np.full(count, key, np.uint64))
    assert sorted(order) == list(range(count))


def test_permutations_are_uncorrelated():
    indices = np.arange(5000)
    first, second = (permute_indices(indices, 5000, np.full(5000, key, np.uint64)) for key in (0, 1))
    for a, b in ((first, indices), (first, second), (first[1:], first[:-1])):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.05


def test_each_epoch_covers_the_text_with_shifted_boundaries():
    dataset = SequenceDataset(np.arange(1000, dtype=np.uint16), 8)
    tokens, loss_mask = dataset.get_shuffled(0, 4 * len(dataset), seed=0)
    assert (np.diff(tokens) == 1).all() and loss_mask.all()
    epochs = np.split(tokens, 4)
    assert all(len(np.unique(epoch)) >= 1000 - 16 for epoch in epochs)
    assert len({tuple(np.sort(epoch[:, 0])) for epoch in epochs}) > 1


def test_order_depends_on_the_seed_but_not_on_the_start_index():
    dataset = SequenceDataset(np.arange(1000, dtype=np.uint16), 8)
    expected = dataset.get_shuffled(0, 300, seed=3)[0]
    assert (dataset.get_shuffled(117, 183, seed=3)[0] == expected[117:]).all()
    assert (dataset.get_shuffled(0, 300, seed=4)[0] != expected).any()


def test_validation_predicts_every_held_out_token_once():
    train, val = SequenceDataset(np.arange(1000, dtype=np.uint16), 8).split(0.1)
    tokens, counts = val.get_sequences(val.get_evenly_spaced_indices(10**6))
    predicted = [
        token for sequence, count in zip(tokens, counts, strict=True) for token in sequence[1 : count + 1]
    ]
    assert predicted == list(range(901, 1000))
    assert train.get_shuffled(0, 1000, seed=0)[0].max() < 900
