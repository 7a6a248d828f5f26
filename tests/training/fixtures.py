import numpy as np
import pytest

WORDS = ["cache", "key", "value", "query", "head", "the", "of", "a", "token", "step"]


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    """Tokens, locks and cached models go to the test's directory."""
    from jaxkv.runtime.startup import start_runtime

    start_runtime()  # keeps the shared compilation cache
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def text():
    words = np.random.default_rng(0).choice(WORDS, (150, 6))
    return "".join(" ".join(line) + "\n" for line in words)


@pytest.fixture
def text_file(tmp_path, text):
    path = tmp_path / "text.txt"
    path.write_text(text)
    return path


@pytest.fixture
def config_file(tmp_path):
    """Most tests train this, so that they share one compiled step."""
    path = tmp_path / "small.toml"
    path.write_text(
        "[model]\nnum_layers = 1\nhidden_size = 16\nnum_heads = 4\nnum_kv_heads = 2\nmlp_size = 16\n"
        "max_context = 16\n[train]\nsteps = 10\nbatch = 8\nlearning_rate = 0.05\n"
    )
    return path


@pytest.fixture
def no_plot(monkeypatch):
    """Plotting takes longer than these runs do."""
    monkeypatch.setattr("jaxkv.training.metrics.plot_loss_curve", lambda *arguments: None)
