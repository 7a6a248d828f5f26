"""Hashes a class's code. It reads bytecode, since a class that a notebook defines has no source file."""

import dataclasses
import functools
import hashlib
import inspect
import types
from typing import Any

_CONSTANT_TYPES = (bool, int, float, complex, str, bytes, types.NoneType, types.EllipsisType)
_LIBRARY_PACKAGES = ("jaxkv", "flax", "builtins")


def hash_class(root: type) -> str:
    """A hash of the class, its bases outside jaxkv, and everything in their modules that they refer to."""
    bases = [base for base in root.__mro__ if base.__module__.partition(".")[0] not in _LIBRARY_PACKAGES]
    module_names, visited_ids = {base.__module__ for base in bases}, set[int]()

    def describe_value(value: Any) -> object:
        if isinstance(value, _CONSTANT_TYPES):
            return value
        if isinstance(value, set | frozenset):
            return sorted(repr(describe_value(item)) for item in value)
        if id(value) in visited_ids:
            return None
        if not isinstance(value, tuple | list | dict):  # a temporary container's id could be reused
            visited_ids.add(id(value))
        return [describe_value(part) for part in _list_parts(value, module_names)]

    return hashlib.sha256(repr(describe_value(bases)).encode()).hexdigest()[:12]


def _list_parts(value: Any, module_names: set[str]) -> list[Any]:
    """The values that determine how `value` behaves. A definition from another module is only named."""
    match value:
        case tuple() | list():
            return list(value)
        case dict():
            return [*value.keys(), *value.values()]
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case property():
            return [value.fget]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.ModuleType():
            return []
        case object(__wrapped__=wrapped) | object(wrapped=wrapped):  # by Flax, `jax.jit` or `staticmethod`
            return [wrapped]
        case type() if value.__module__ in module_names:
            members = {
                k: x for k, x in sorted(vars(value).items()) if not k.startswith("__") or k == "__call__"
            }
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            return [members, [field.default_factory for field in fields]]
        case types.FunctionType() if value.__module__ in module_names:
            referenced = [value.__globals__.get(name) for name in _list_names(value.__code__)]
            closure = inspect.getclosurevars(value).nonlocals
            return [value.__code__, value.__defaults__, value.__kwdefaults__, referenced, dict(closure)]
        case object(__qualname__=name):
            return [name]
        case object(tobytes=get_bytes):  # an array
            return [hashlib.sha256(get_bytes()).digest()]
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    return (
        [type(value), getattr(value, "__dict__", None)]
        if is_record or type(value).__module__ in module_names
        else []
    )


def _list_names(code: types.CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _list_names(inner))]
