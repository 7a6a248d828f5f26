"""The "jaxkv" logger. It writes to standard error at level INFO; configure it as any other logger."""

import logging
import sys
from typing import TextIO


class _StderrHandler(logging.StreamHandler[TextIO]):
    """Follows `sys.stderr`, which notebooks and live progress bars replace."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


logger = logging.getLogger("jaxkv")
logger.addHandler(_StderrHandler())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
