"""Decodes JSON that a user wrote."""

import json
from typing import Any

from jaxkv.errors import JaxkvError


def decode_json(text: str, subject: str) -> Any:
    """The value in `text`, or an error that starts with `subject`, such as a flag or a path."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JaxkvError(f"{subject} is not valid JSON: {error}") from None
