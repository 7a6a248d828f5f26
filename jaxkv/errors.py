"""The exception that jaxkv raises for invalid input, and the messages that several packages share."""

import difflib
from collections.abc import Iterable


class JaxkvError(ValueError):
    """Invalid input. The message names the cause, and the command line prints it without a traceback."""


class ContextLengthError(JaxkvError):
    """A prompt and its output do not fit the context."""


class DivergenceError(JaxkvError):
    """A training run's loss is not finite."""


def suggest_name(name: object, known_names: Iterable[str]) -> str | None:
    """A question that offers the closest spelling of `name`, if one is close."""
    matches = difflib.get_close_matches(str(name), list(known_names), n=1, cutoff=0.7)
    return f"did you mean {matches[0]!r}?" if matches else None


def create_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> JaxkvError:
    """The error for a name outside `known_names`, with the closest spelling or else the whole list."""
    known_names = list(known_names)
    hint = suggest_name(name, known_names) or f"choose from {', '.join(known_names)}"
    return JaxkvError(f"unknown {kind} {name!r}; {hint}")


def create_not_finite_error(dtype: str) -> JaxkvError:
    cause = (
        "float16 overflowed: use bfloat16 or float32" if dtype == "float16" else "the weights may be damaged"
    )
    return JaxkvError(f"the model's logits are not finite; {cause}")
