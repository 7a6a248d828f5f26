import pytest


@pytest.fixture(autouse=True)
def isolate_cache_directory(tmp_path, monkeypatch):
    """Store distillation runs under `tmp_path`, and skip plotting their curves."""
    from jaxkv.runtime.startup import start_runtime

    start_runtime()  # fixes the compilation cache's directory before JAXKV_CACHE changes
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("jaxkv.training.metrics.plot_loss_curve", lambda *arguments: None)
