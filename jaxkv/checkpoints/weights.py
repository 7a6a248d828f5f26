"""Reads safetensors files into the decoder's variables, one tensor at a time."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open

from jaxkv.config.generation import Settings
from jaxkv.config.model import ModelConfig
from jaxkv.config.weight_shapes import Shapes
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.errors import JaxkvError
from jaxkv.model import Variables

# Given a weight's name and its host array, returns the value to store in the variables.
type PlaceWeight = Callable[[str, np.ndarray], object]

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclasses.dataclass(frozen=True)
class TensorMapping:
    """The weights that one stored tensor concatenates along their first axis, before any transposition."""

    weights: tuple[str, ...]  # such as "layer_0.query"
    transposed: bool = False
    group_count: int = 1  # the number of consecutive groups, each with an equal slice of every weight
    interleaved_rows: int = 0  # each group ends with this many rotary channels, whose pairs are adjacent
    unused_rows: int = 0  # the number of rows before the first weight

    def get_row_order(self, row_count: int) -> np.ndarray:
        """For each of a group's rows in jaxkv's order, its index in the stored group."""
        rows, start = np.arange(row_count), row_count - self.interleaved_rows
        return np.concatenate([rows[:start], rows[start::2], rows[start + 1 :: 2]])


class _TensorEntry(NamedTuple):
    path: Path
    offset: int  # in bytes, from the start of the file
    shape: tuple[int, ...]
    dtype: str  # safetensors' name, such as "BF16"


class TensorFiles:
    """The tensors of one or more safetensors files, by name."""

    def __init__(self, paths: Collection[Path]) -> None:
        self._entries: dict[str, _TensorEntry] = {}
        for path in sorted(paths):
            if not path.is_file():
                raise JaxkvError(f"the weights file {path} is missing")
            try:
                with safe_open(path, "numpy", backend="pread") as validated, path.open("rb") as file:
                    # safetensors validates the header, but does not expose the tensors' offsets.
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    data_start = file.tell()
                    for name in validated.offset_keys():
                        info = header[name]
                        offset = data_start + info["data_offsets"][0]
                        self._entries[name] = _TensorEntry(path, offset, tuple(info["shape"]), info["dtype"])
            except SafetensorError as error:
                raise JaxkvError(f"{path} is truncated or is not a safetensors file ({error})") from None

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def get_dtype(self, name: str) -> str:
        dtype = self._entries[name].dtype
        if dtype not in _DTYPES:
            raise JaxkvError(f"the tensor {name} is stored as {dtype}; jaxkv reads {', '.join(_DTYPES)}")
        return _DTYPES[dtype]

    def map_tensor(self, name: str) -> np.ndarray:
        """A memory-mapped view. One mapping per tensor keeps the whole file from becoming resident."""
        entry = self._entries[name]
        return np.asarray(
            np.memmap(entry.path, jnp.dtype(self.get_dtype(name)), "r", entry.offset, entry.shape)
        )

    def are_equal(self, first: str, second: str) -> bool:
        return np.array_equal(self.map_tensor(first), self.map_tensor(second))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model on disk, with its config, tokenizer and sampling defaults loaded, but not its weights."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    defaults: Settings
    files: TensorFiles
    tensors: Mapping[str, TensorMapping]
    ignored: Collection[str] = ()

    def read_variables(
        self, dtype: str, place_weight: PlaceWeight = lambda _, array: jax.device_put(array)
    ) -> Variables:
        """The weights in `dtype`. `place_weight(name, array)` finishes before the next one is read."""
        shapes = get_weight_shapes(self.config)
        self._validate_tensors(shapes)
        params = {}
        # The current tensor is in memory twice, so reading the largest first minimizes peak memory.
        for name in sorted(self.tensors, key=lambda name: -math.prod(self.files.get_shape(name))):
            mapping, tensor = self.tensors[name], self.files.map_tensor(name)
            tensor = (tensor.T if mapping.transposed else tensor)[mapping.unused_rows :]
            ends = np.cumsum([shapes[weight][0] // mapping.group_count for weight in mapping.weights])
            groups = tensor.reshape(mapping.group_count, -1, *tensor.shape[1:])
            if mapping.interleaved_rows:
                groups = groups[:, mapping.get_row_order(groups.shape[1])]
            parts = np.split(groups, ends[:-1], axis=1)
            for weight, part in zip(mapping.weights, parts, strict=True):
                array = _copy_aligned(part, jnp.dtype(dtype)).reshape(shapes[weight])
                params[weight] = jax.block_until_ready(place_weight(weight, array))
        return {"params": traverse_util.unflatten_dict(params, sep=".")}

    def _validate_tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for problem, names in (
            ("is missing the", self.tensors.keys() - self.files.names),
            ("has the unexpected", set(self.files.names) - self.tensors.keys() - set(self.ignored)),
        ):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise JaxkvError(
                    f"the checkpoint {problem} tensor {min(names)}{more}: its weights do not match its config"
                )
        for name, mapping in self.tensors.items():
            row_count = mapping.unused_rows + sum(shapes[weight][0] for weight in mapping.weights)
            shape = (row_count, *shapes[mapping.weights[0]][1:])
            shape = shape[::-1] if mapping.transposed else shape
            if (stored_shape := self.files.get_shape(name)) != shape:
                raise JaxkvError(
                    f"the tensor {name} has shape {stored_shape}, but the config requires {shape}"
                )
            self.files.get_dtype(name)  # raises for an unsupported dtype


def _copy_aligned(source: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy on a 64-byte boundary, which JAX's CPU backend uses without another copy."""
    size = source.size * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(source.shape)
    np.copyto(copy, source, casting="unsafe")
    return copy


def get_variable_shapes(config: ModelConfig) -> Variables:
    """The float32 shapes of `Decoder(config)`'s variables, unfused as in a file, with nothing allocated."""

    def describe_weights(shapes: Shapes) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in sorted(shapes)}

    params = describe_weights(config.get_non_layer_weight_shapes())
    for index, spec in enumerate(config.layer_specs):
        params[f"layer_{index}"] = describe_weights(config.get_layer_weight_shapes(spec))
    return {"params": params}


def get_weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every weight's shape by its dotted name, such as "layer_0.query"."""
    flat = traverse_util.flatten_dict(get_variable_shapes(config)["params"], sep=".")
    return {name: weight.shape for name, weight in flat.items()}
