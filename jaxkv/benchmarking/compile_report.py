"""Compiles prefill and greedy decoding with XLA:GPU, with no GPU and no weights, and reports their cost."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxkv.cache import KVCache, allocate
from jaxkv.checkpoints.device_weights import fuse_if_unsharded, is_quantized_weight
from jaxkv.checkpoints.weights import get_weight_shapes
from jaxkv.config.cache_layout import cache_layout, count_pages
from jaxkv.config.dtypes import DTypeLike
from jaxkv.config.kv_budget import create_budgeted_layout
from jaxkv.config.load_options import BatchSize, LoadOptions, LoadOptionsKwargs
from jaxkv.config.model import ModelConfig
from jaxkv.config.validation import TokenCount, parse_table, validate_value
from jaxkv.decode import decode, prefill
from jaxkv.engine.calibration import requires_smoothing
from jaxkv.engine.compiled_functions import get_shardings, jit_function
from jaxkv.engine.host_state import create_idle_state
from jaxkv.errors import JaxkvError
from jaxkv.model import Decoder, Variables
from jaxkv.ops.kv_smoothing import HeadStatistics
from jaxkv.ops.matmul import Int8Matrix
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.devices import get_native_dtype
from jaxkv.runtime.gpu_targets import create_compile_only_devices, get_gpu_target
from jaxkv.runtime.sharding import adapt_layout, get_weight_sharding, make_mesh

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\((.*)$", re.MULTILINE)
_CONTROL_FLOW = ("while", "conditional")
_NO_LAUNCH = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "add-dependency",
)


@dataclasses.dataclass(frozen=True)
class CompileReport:
    batch: int
    context: int  # the cache's capacity in tokens per sequence, all of which attention reads
    launches_per_step: int  # kernels, library calls and copies in one greedy step
    control_flow_per_step: int  # loops and conditionals within that step
    temporary_bytes: int  # of the decode loop. All bytes are for one device
    prefill_temporary_bytes: int  # of the largest prefill step
    cache_bytes: int
    device: str
    dtype: str
    jax_version: str


class OfflineCompiler:
    """Compiles one model's programs, with XLA attention, for one of `GPU_TARGETS`."""

    def __init__(
        self,
        config: ModelConfig,
        gpu: str,
        dtype: DTypeLike | None = None,
        **options: Unpack[LoadOptionsKwargs],
    ) -> None:
        self.gpu, self.options = gpu, parse_table(LoadOptions, options, "load")
        generation = get_gpu_target(gpu).compute_capability[0]
        self.config = config.replace(dtype=dtype or get_native_dtype(config.dtype, generation))
        self.mesh_shape = self.options.mesh_shape
        self.options.check_config(config)
        self._mesh = make_mesh(
            self.mesh_shape, create_compile_only_devices(gpu, self.mesh_shape.device_count)
        )
        self.model = Decoder(self.config, Backend("gpu", self._mesh if self.options.mesh else None))
        self._variables = _describe_variables(self.config, self.options, self._mesh)

    def report_cases(self, batch: Sequence[int], context: Sequence[int]) -> Iterator[CompileReport]:
        """By default, 1 x 256 and 32 x 4,096, or as many tokens as the model takes."""
        batch = validate_value("batch", batch, tuple[BatchSize, ...])
        context = validate_value("context", context, tuple[TokenCount, ...])
        short, long = (min(tokens, self.config.max_context) for tokens in (256, 4096))
        cases = list(itertools.product(batch or [1], context or [short]))
        if max(context, default=0) > self.config.max_context:
            raise JaxkvError(
                f"context ({max(context)}) exceeds the model's limit of {self.config.max_context}"
            )
        return itertools.starmap(self.report, cases if batch or context else [(1, short), (32, long)])

    def report(self, batch_size: int, context: int) -> CompileReport:
        loop = self.compile_decode(batch_size, context)
        operations = count_step_operations(loop.as_text() or "")
        return CompileReport(
            batch_size,
            context,
            operations.total(),
            sum(operations[name] for name in _CONTROL_FLOW),
            get_temporary_bytes(loop),
            get_temporary_bytes(self.compile_prefill(batch_size, context)),
            self.mesh_shape.shard_layout(self._describe_cache(batch_size, context).layout).nbytes,
            self.gpu,
            self.config.dtype,
            jax.__version__,
        )

    def compile_decode(self, batch_size: int, context: int) -> jax.stages.Compiled:
        cache = self._describe_cache(batch_size, context)
        state = create_idle_state(dataclasses.replace(cache.layout, context=1))
        state = state.replace(tokens=jax.ShapeDtypeStruct((cache.layout.batch, context), np.int32))
        return self._compile(decode, cache, state, np.int32(1), np.int32(1))

    def compile_prefill(self, batch_size: int, context: int) -> jax.stages.Compiled:
        cache, backend = self._describe_cache(batch_size, context), self.model.backend
        chunk_size = backend.limit_chunk_size(context, cache.layout.batch)
        counts = np.zeros(backend.get_prefill_batch_size(chunk_size, cache.layout.batch), np.int32)
        if len(counts) < cache.layout.batch:
            cache = cache.replace(batch_indices=counts, lengths=counts)
        return self._compile(prefill, cache, np.zeros((len(counts), chunk_size), np.int32), counts)

    def _describe_cache(self, batch_size: int, context: int) -> KVCache:
        options, batch_size = self.options, self.mesh_shape.pad_batch_size(batch_size)
        layout = cache_layout(self.config, batch_size, context, options.kv_dtype)
        layout = create_budgeted_layout(layout, options.kv_budget, self.mesh_shape.model)
        layout = adapt_layout(layout, False, self.mesh_shape)
        if options.page_size:
            page_count = options.pages or batch_size * count_pages(context, options.page_size)
            layout = dataclasses.replace(layout, page_size=options.page_size, pages=page_count)
        return jax.eval_shape(lambda: allocate(layout, Backend("gpu"))).replace(max_kv_length=context)

    def _compile(self, function: Callable[..., PyTree], *arguments: PyTree) -> jax.stages.Compiled:
        shapes = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            arguments,
            get_shardings(arguments, self._mesh),
        )
        return jit_function(function, self.model, donate=True).lower(self._variables, *shapes).compile()


def get_temporary_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    return memory.temp_size_in_bytes


def count_step_operations(hlo_text: str) -> collections.Counter[str]:
    """The launches, by opcode, in one iteration of the entry computation's loop. Inner loops count once."""
    computations = {
        "ENTRY" if entry else name: _INSTRUCTION.findall(body)
        for entry, name, body in _COMPUTATION.findall(hlo_text)
    }

    def count_callees(attributes: str) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        for callee in re.findall(r"%([\w.-]+)", attributes):
            for opcode, inner_attributes in computations.get(callee, ()):
                if opcode in (*_CONTROL_FLOW, "call"):
                    counts += count_callees(inner_attributes)
                counts[opcode] += opcode not in (*_NO_LAUNCH, "call") and not opcode.endswith("-done")
        return +counts

    loops = (count_callees(attributes) for opcode, attributes in computations["ENTRY"] if opcode == "while")
    return max(loops, key=collections.Counter.total)


def _describe_variables(config: ModelConfig, options: LoadOptions, mesh: Mesh) -> Variables:
    """The shapes and shardings of `LM.variables`. An int8 cache is assumed to need no smoothing."""

    def create_variables() -> Variables:
        weights = {
            name: Int8Matrix(jnp.zeros(shape, jnp.int8), jnp.zeros(shape[0]))
            if is_quantized_weight(options, name, shape)
            else jnp.zeros(shape, config.dtype)
            for name, shape in get_weight_shapes(config).items()
        }
        variables = fuse_if_unsharded(
            config, options, {"params": traverse_util.unflatten_dict(weights, sep=".")}
        )
        if requires_smoothing(cache_layout(config, 1, 1, options.kv_dtype)) and config.has_grouped_attention:
            variables["smoothing"] = {
                f"layer_{index}": {
                    "statistics": HeadStatistics(*jnp.zeros((3, spec.num_kv_heads, spec.head_dim)))
                }
                for index, spec in enumerate(config.layer_specs)
                if not spec.is_recurrent
            }
        return variables

    def add_sharding(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        name = [part.key for part in path if hasattr(part, "key")][-1]
        return x.update(sharding=get_weight_sharding(name, x.shape, config, mesh))

    return jax.tree.map_with_path(add_sharding, jax.eval_shape(create_variables))
