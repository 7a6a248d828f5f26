"""The `jaxkv-lm-eval` command: lm-evaluation-harness's command line, with the model "jaxkv" registered."""

import importlib
import importlib.util
import os
import sys

from jaxkv.errors import JaxkvError


def main() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        sys.exit("jaxkv: this command needs lm-evaluation-harness: install jaxkv with its lm-eval extra")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # otherwise `datasets` reports each load
    importlib.import_module("jaxkv.evaluation.harness")
    try:
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    except JaxkvError as error:
        sys.exit(f"jaxkv: {error}")


if __name__ == "__main__":
    main()
