import numpy as np
import pytest

import jaxkv
from jaxkv.errors import JaxkvError
from jaxkv.training.job import prepare_job
from tests.training.fixtures import no_plot  # noqa: F401


@pytest.fixture(scope="module")
def corpus():
    return prepare_job("associative-recall").corpus


def test_targets_of_validation_sequences_are_the_values_of_repeated_keys(corpus):
    tokens, masks = corpus.val.get_batch(np.arange(500))
    for sequence, mask in zip(tokens[:, :48], masks, strict=True):
        pairs, queries = (dict(half.tolist()) for half in sequence.reshape(2, 12, 2))
        assert len(pairs) == 12 and queries == pairs and list(queries) != list(pairs)
        assert (np.flatnonzero(mask) + 1).tolist() == list(range(25, 48, 2))
    assert set(tokens[:, :48:2].ravel()) == set(range(64))
    assert set(tokens[:, 1:48:2].ravel()) == set(range(64, 128))


def test_half_of_the_training_sequences_are_periodic_and_none_is_a_validation_sequence(corpus):
    tokens, masks = corpus.train.get_shuffled(0, 1000, seed=0)
    periods = []
    for sequence, mask in zip(tokens[:, :48], masks, strict=True):
        period = len(set(sequence))
        if (sequence[period:] == sequence[:-period]).all():
            periods.append(period)
            assert (np.flatnonzero(mask) + 1).tolist() == list(range(period + 1, 48))
    assert 450 < len(periods) < 550 and set(periods) == set(range(3, 25))
    assert set(map(bytes, tokens[:, :48].astype(np.uint32))).isdisjoint(
        map(bytes, corpus.val.tokens.reshape(-1, 48))
    )


def test_data_does_not_depend_on_the_seed_or_the_steps(corpus):
    assert prepare_job("associative-recall", seed=1, steps=5).corpus.fingerprint == corpus.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": ["text"]}, "data and val_data do not apply"),
        ({"tokenizer": "byte"}, "tokenizer and lines do not apply"),
        ({"context": 7}, "needs a context between 8 and"),
        ({"vocab_size": 23}, "twice vocab_size"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(JaxkvError, match=message):
        prepare_job("associative-recall", **options)


@pytest.mark.slow
@pytest.mark.usefixtures("no_plot")
def test_preset_trains_and_its_model_is_evaluated(tmp_path):
    sizes = {"layers": 1, "hidden_size": 16, "context": 8, "batch": 8, "val_tokens": 512}
    result = jaxkv.train("associative-recall", out=tmp_path / "run", steps=30, progress=False, **sizes)
    assert result.val_loss < np.log(128) - 0.05
    assert list(jaxkv.evaluate_recall(result.folder, 8, samples=1).by_task) == ["associative"]
