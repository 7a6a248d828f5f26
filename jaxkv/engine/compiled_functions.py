"""Compiles functions of the model once for each set of shapes, and records the compilation time."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxkv.cache import KVCache
from jaxkv.engine.speculative import SpeculativePair
from jaxkv.model import Decoder
from jaxkv.runtime.sharding import get_buffer_sharding, get_replicated_sharding

_COMPILE_EXECUTOR = ThreadPoolExecutor(2, "jaxkv-compile")


class CompiledFunctionCache:
    """Calls `function(model, variables, cache, *arguments)` compiled, donating the cache."""

    def __init__(self, model: Decoder | SpeculativePair, variables: PyTree) -> None:
        self.model, self.variables = model, variables
        self.compile_seconds = 0.0
        self._compiled: dict[Hashable, Future[jax.stages.Compiled]] = {}

    def __call__[Result](
        self, function: Callable[..., Result], *arguments: PyTree, donate: bool = True
    ) -> Result:
        arguments = self._shard_arguments(arguments)
        return self.compile(function, *arguments, donate=donate)(self.variables, *arguments)

    def compile(
        self, function: Callable[..., Any], *arguments: PyTree, donate: bool = True
    ) -> jax.stages.Compiled:
        future = self.start_compiling(function, *arguments, donate=donate)
        if not future.done():
            with self._record_compile_time():
                return future.result()
        return future.result()

    def start_compiling(
        self, function: Callable[..., Any], *arguments: PyTree, donate: bool = True
    ) -> Future[jax.stages.Compiled]:
        """Start compiling in the background, unless that is done already."""
        leaves, structure = jax.tree.flatten(arguments)
        key = function, donate, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if key not in self._compiled:
            with self._record_compile_time():
                lowered = jit_function(function, self.model, donate).lower(
                    self.variables, *self._shard_arguments(arguments)
                )
                self._compiled[key] = _COMPILE_EXECUTOR.submit(lowered.compile)
        return self._compiled[key]

    def _shard_arguments(self, arguments: PyTree) -> PyTree:
        mesh = self.model.backend.mesh
        return jax.device_put(arguments, get_shardings(arguments, mesh)) if mesh else arguments

    @contextlib.contextmanager
    def _record_compile_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start_time


@functools.lru_cache(maxsize=128)
def jit_function(
    function: Callable[..., Any], model: Decoder | SpeculativePair, donate: bool
) -> jax.stages.Wrapped:
    mesh = model.backend.mesh

    def call_function(*arguments: PyTree) -> PyTree:
        result = function(model, *arguments)
        return jax.lax.with_sharding_constraint(result, get_shardings(result, mesh)) if mesh else result

    call_function.__name__ = function.__name__
    return jax.jit(
        call_function, donate_argnums=(1,) * donate, compiler_options=model.backend.compiler_options
    )


def get_shardings(tree: PyTree, mesh: Mesh) -> PyTree:
    """Caches are sharded. Everything else is replicated, so that every process can read it."""

    def get_sharding(node: PyTree) -> PyTree:
        replicated = jax.tree.map(lambda _: get_replicated_sharding(mesh), node)
        if not isinstance(node, KVCache) or not node.layers:
            return replicated
        layers = (node.layout.get_buffers(layer) for layer in node.layout.layers)
        return replicated.replace(
            layers=tuple({k: get_buffer_sharding(x, mesh) for k, x in layer.items()} for layer in layers)
        )

    return jax.tree.map(get_sharding, tree, is_leaf=lambda node: isinstance(node, KVCache))
