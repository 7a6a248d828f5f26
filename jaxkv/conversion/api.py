"""`jaxkv.convert` and its result."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from jaxkv.config.conversion import ConversionConfig, ConversionKwargs, ConversionTarget, SizeName
from jaxkv.config.sources import Source, expand_path
from jaxkv.config.validation import Table, drop_unset, parse_table, to_table
from jaxkv.conversion.converter import Converter
from jaxkv.conversion.targets import count_cache_bytes, validate_target
from jaxkv.data.reader import Data, list_data_files
from jaxkv.lm import LM
from jaxkv.loading import load_in_stored_dtype
from jaxkv.reporting.tables import format_table
from jaxkv.storage.files import reserve_empty_directory
from jaxkv.storage.io_errors import report_io_errors


@dataclasses.dataclass(frozen=True)
class ModelMetrics:
    """The loss and size of a model before or after conversion."""

    kv_heads: int | tuple[int, ...]  # one count, or one per layer
    loss: float  # in nats per token, on the validation data
    bytes_per_token: int  # of the KV cache
    parameters: int
    kv_rank: int | tuple[int, ...] | None = None  # the values that a latent cache holds per token and layer


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The result of `jaxkv.convert`. Printing it gives a table."""

    model: LM = dataclasses.field(repr=False)
    before: ModelMetrics
    after: ModelMetrics
    tokens: int  # the number of predicted tokens in each loss
    folder: Path | None  # where `model` was saved

    def as_dict(self) -> Table:
        """What `jaxkv convert --json` prints."""
        return {
            "before": to_table(self.before),
            "after": to_table(self.after),
            "tokens": self.tokens,
            "folder": self.folder and str(self.folder),
        }

    def __str__(self) -> str:
        header: tuple[str, ...] = ("", "KV heads", "KV rank", "loss", "cache bytes per token", "parameters")
        rows: list[tuple[str, ...]] = [
            (
                name,
                *map(_format_sizes, (x.kv_heads, x.kv_rank)),
                f"{x.loss:.4f}",
                f"{x.bytes_per_token:,}",
                f"{x.parameters:,}",
            )
            for name, x in (("before", self.before), ("after", self.after))
        ]
        header, *rows = (row if self.after.kv_rank else row[:2] + row[3:] for row in (header, *rows))
        table = format_table(rows, header=header)
        for name, sizes in (("KV heads", self.after.kv_heads), ("KV rank", self.after.kv_rank)):
            table += f"\n{name} by layer: {','.join(map(str, sizes))}" if isinstance(sizes, tuple) else ""
        location = f" The model is in {self.folder}" if self.folder else ""
        return f"{table}\nLosses are over {self.tokens:,} held-out tokens.{location}"


@report_io_errors("convert")
def convert(
    model: LM | Source,
    kv_heads: int | Sequence[int] | None = None,
    data: Data | None = None,
    out: Source | None = None,
    *,
    kv_rank: int | Sequence[int] | None = None,
    rope_head_dim: int | None = None,
    bytes_per_token: int | None = None,
    allocate: SizeName | None = None,
    val_data: Data | None = None,
    progress: bool = True,
    **settings: Unpack[ConversionKwargs],
) -> Conversion:
    """Create a copy of `model` with a smaller KV cache, and measure the loss and cache size before and after.

    Give one of `kv_heads`, `kv_rank` and `bytes_per_token`.

    Args:
        model: An `LM`, or a source that `jaxkv.load` accepts. It is not modified.
        kv_heads: A divisor of the model's number of KV heads, or one for each layer.
        data: Text for calibration and distillation, as for `jaxkv.train`. By default the built-in text.
        out: A new or empty directory to save the converted model in. By default nothing is saved.
        kv_rank: The number of values per token and layer in a latent cache, or one for each layer.
        rope_head_dim: How many of those form a decoupled rotary key, with which decoding is absorbed. By
            default a model with RoPE expands its keys at each step, which is slower and adds less loss.
        bytes_per_token: A budget for the whole cache, which is divided among the layers by their sensitivity.
        allocate: The size that `bytes_per_token` chooses for each layer. By default "kv_rank".
        val_data: Text to measure the losses on. By default the start of `data` is held out.
        progress: Show progress bars.
        settings: The fields of `ConversionConfig`, such as `method`, `steps` (of distillation) and `context`.
    """
    config = parse_table(ConversionConfig, drop_unset(settings), "convert")
    sizes = {"kv_heads": kv_heads, "kv_rank": kv_rank, "bytes_per_token": bytes_per_token}
    target = parse_table(
        ConversionTarget, sizes | {"rope_head_dim": rope_head_dim, "allocate": allocate}, "convert"
    )
    # Report invalid paths before loading the model, which is slow.
    for source in (data, val_data):
        list_data_files([] if source is None else source)
    output_directory = None if out is None else expand_path(out)
    with reserve_empty_directory(output_directory) if output_directory else contextlib.nullcontext():
        original = load_in_stored_dtype(model).extend_context(config.context)
        validate_target(original, target, config.method)
        converter = Converter.from_model(original, data, val_data, config, progress)
        before = _measure_model(converter, original)
        with converter.convert_and_save(target, output_directory) as converted:
            after = before if converted is original else _measure_model(converter, converted)
    return Conversion(converted, before, after, converter.data.val_target_count, output_directory)


def _measure_model(converter: Converter, lm: LM) -> ModelMetrics:
    config, loss = lm.config, converter.compute_val_loss(lm)
    rank, rotary_size = config.kv_lora_rank, config.rope_head_dim or 0
    kv_rank = tuple(x + rotary_size for x in rank) if isinstance(rank, tuple) else rank and rank + rotary_size
    return ModelMetrics(config.num_kv_heads, loss, count_cache_bytes(lm, config), config.parameters, kv_rank)


def _format_sizes(sizes: int | tuple[int, ...] | None) -> str:
    return f"{min(sizes)} to {max(sizes)}" if isinstance(sizes, tuple) else str(sizes or "")
