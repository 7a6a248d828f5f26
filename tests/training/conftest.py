from tests.training.fixtures import config_file, isolated_cache, no_plot, text, text_file  # noqa: F401
