"""The attention classes that a program has registered, by the name that a config stores.

A config never causes an import: a name that is not registered is an error.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

from jaxkv.config.code_hash import hash_class
from jaxkv.errors import JaxkvError

_CLASSES: dict[str, Any] = {}  # subclasses of `jaxkv.Attention`


def register_attention[Class: type](name: str) -> Callable[[Class], Class]:
    """A decorator for a subclass of `jaxkv.Attention`, which `ModelConfig(attention_kind=name)` then uses."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise JaxkvError(f'register_attention takes a name, as in @register_attention("mine"), not {name!r}')

    def register_class(attention_class: Class) -> Class:
        if not hasattr(attention_class, "project_heads"):
            raise JaxkvError(f"{attention_class.__name__} must be a subclass of jaxkv.Attention")
        if inspect.isfunction(inspect.getattr_static(attention_class, "get_cache_shape")):
            raise JaxkvError(f"{attention_class.__name__}.get_cache_shape must be a @staticmethod")
        _CLASSES[name] = attention_class
        return attention_class

    return register_class


def resolve_attention_kind(kind: str) -> str:
    """`NAME@HASH` with the hash of the class's current code, so that configs differ when the code does."""
    name = kind.partition("@")[0]
    if name not in _CLASSES:
        raise JaxkvError(
            f"attention_kind {name!r} is not registered: in Python, first run the code that defines it with "
            f'@jaxkv.register_attention("{name}")'
        )
    return f"{name}@{hash_class(_CLASSES[name])}"


def get_attention_class(kind: str) -> Any:
    """The class of a resolved `kind`. Functions that were compiled for older code must not mix with newer."""
    name = kind.partition("@")[0]
    if resolve_attention_kind(kind) != kind:
        raise JaxkvError(
            f"the code of attention_kind {name!r} has changed: load the model or the config again"
        )
    return _CLASSES[name]
