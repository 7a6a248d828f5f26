"""Each architecture's preset trains, is saved, and samples."""

import numpy as np
import pytest

import jaxkv
from tests.helpers import generate_uncached
from tests.training.fixtures import no_plot  # noqa: F401


@pytest.mark.slow
@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("tiny-per-layer", {}),
        ("tiny-shared", {"remat": True}),
        ("tiny-tied", {}),
        ("tiny-gated", {}),
        ("tiny-mla", {"mesh": {"data": 2, "model": 2}}),
    ],
)
def test_preset_learns_and_its_saved_model_decodes_exactly(tmp_path, preset, options):
    tokens, sizes = np.arange(2000) % 7, {"hidden_size": 32, "vocab_size": 16, "context": 16, "batch": 2}
    result = jaxkv.train(preset, tokens, tmp_path / "run", steps=20, progress=False, **sizes, **options)
    assert result.val_loss < 0.5 * result.metrics()[0]["loss"]
    lm = jaxkv.load(result.folder)
    assert lm.generate([1, 2], temperature=0, max_new_tokens=6).tokens == generate_uncached(lm, [1, 2], 6)
