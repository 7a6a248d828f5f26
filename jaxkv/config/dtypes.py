"""The dtypes of models and caches, and their common spellings."""

from collections.abc import Sequence
from typing import Protocol

from jaxkv.errors import JaxkvError, create_unknown_name_error


class _NumpyDType(Protocol):
    @property
    def itemsize(self) -> int: ...


type DTypeLike = str | type | _NumpyDType  # as "bf16", `jnp.bfloat16` or `array.dtype`
type KVDTypeLike = DTypeLike | Sequence[DTypeLike]  # also "int8/int4", or the keys' and the values' as a pair

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp8": 8, "int8": 8, "int4": 4}
_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float", "32"), "float32"),
    **dict.fromkeys(("bf16", "16"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("f8", "float8", "e4m3", "fp8_e4m3", "float8_e4m3fn"), "fp8"),
    **dict.fromkeys(("i8", "8"), "int8"),
    **dict.fromkeys(("i4", "4"), "int4"),
}


def parse_model_dtype(dtype: DTypeLike) -> str:
    """The canonical name of a model's dtype."""
    return _parse_dtype(dtype, "dtype", FLOAT_DTYPES)


def parse_kv_dtypes(kv_dtype: KVDTypeLike) -> tuple[str, str]:
    """The canonical dtypes of keys and of values, given as one (`"int8"`) or two (`"int8/int4"`)."""
    if isinstance(kv_dtype, str):
        kv_dtype = kv_dtype.split("/", 1)
    dtypes = kv_dtype if isinstance(kv_dtype, list | tuple) else [kv_dtype]
    if len(dtypes) not in (1, 2):
        raise JaxkvError(f"kv_dtype must be one dtype, or one for keys and one for values, not {kv_dtype!r}")
    return _parse_dtype(dtypes[0], "kv_dtype", tuple(BITS)), _parse_dtype(dtypes[-1], "kv_dtype", tuple(BITS))


def _parse_dtype(dtype: object, option: str, allowed: tuple[str, ...]) -> str:
    name = str(getattr(dtype, "__name__", dtype)).strip().lower()
    name = name.removesuffix("s").removesuffix("bit").rstrip(" -")
    name = _SPELLINGS.get(name, name)
    if name not in allowed:
        raise create_unknown_name_error(option, dtype, allowed)
    return name
