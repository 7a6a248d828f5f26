"""Recognizes I/O errors in any library's exceptions, and reports each as one `OSError`."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxkv.errors import JaxkvError

# safetensors and tokenizers ("os error 28") and TensorStore give the errno only in an exception's text.
_ERRNO_PATTERN = re.compile(r"(?:\(os error |OS error |os_error_code=')(\d+)")
_DISK_FULL_NAMES = ("ENOSPC", "EDQUOT")
_TRANSIENT_NAMES = ("EIO", "ESTALE", "ENOTCONN", "ETIMEDOUT")
_HINTS = {
    **dict.fromkeys(_DISK_FULL_NAMES, "; free some space and run it again"),
    **dict.fromkeys(_TRANSIENT_NAMES, "; check the drive and run it again"),
    **dict.fromkeys(("EACCES", "EPERM", "EROFS", "EFBIG", "EMFILE"), ""),
}


def find_io_error(error: BaseException | None) -> OSError | None:
    """The storage failure in `error`'s chain, if any. A missing file is not a storage failure."""
    while error is not None:
        # safetensors reports every failure to open a file as a missing file, with no errno.
        prefix, _, path = str(error).partition(": ")
        if prefix == "No such file or directory" and os.path.exists(path):
            code = errno.EIO if os.access(path, os.R_OK) else errno.EACCES
            return OSError(code, os.strerror(code), path)
        match = _ERRNO_PATTERN.search(str(error))
        code = getattr(error, "errno", None) or (int(match[1]) if match else 0)
        if errno.errorcode.get(code) in _HINTS:
            return OSError(code, os.strerror(code), getattr(error, "filename", None))
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def report_io_errors(action: str, path: Path | None = None) -> Iterator[None]:
    """Raise a storage failure as an `OSError` with its `errno`, and the message "cannot ACTION PATH: ...".

    The innermost report is kept. Without `path`, the message names the failed file if that is known.
    """
    try:
        yield
    except JaxkvError:  # already one message, and its cause may be the network
        raise
    except Exception as error:
        is_reported = isinstance(error, OSError) and error.errno and error.strerror is None
        if is_reported or (cause := find_io_error(error)) is None:
            raise
        subject = f" {path}" if path else f" ({cause.filename})" if cause.filename else ""
        hint = _HINTS[errno.errorcode[cause.errno or 0]]
        reported = type(cause)(f"cannot {action}{subject}: {cause.strerror}{hint}")
        reported.errno = cause.errno
        raise reported from None


def read_unless_damaged[T](path: Path, read: Callable[[], T]) -> T:
    """The result of `read`. Raises `JaxkvError` if `path` is damaged, and `OSError` if it cannot be read.

    `Path.is_file` and `Path.glob` report an I/O error as a missing file, so damage must be seen twice.
    """

    def read_once() -> T:
        try:
            return read()
        except JaxkvError as error:
            raise find_io_error(error) or error from None

    with report_io_errors("read", path):
        with contextlib.suppress(JaxkvError):
            return read_once()
        os.listdir(path)
        return read_once()
