"""Prints the tables of loss after conversion in docs/convert.md."""

import typing
from pathlib import Path

import tyro

import jaxkv
from jaxkv.config.conversion import ConversionConfig, ConversionMethod, ConversionTarget, SizeName
from jaxkv.config.validation import to_table
from jaxkv.conversion.converter import Converter


def main(
    model: str,
    texts: list[Path],
    data: Path | None = None,
    kv_heads: tuple[int, ...] = (),
    kv_rank: tuple[int, ...] = (),
    rope_head_dim: tuple[int, ...] = (0,),
    bytes_per_token: tuple[int, ...] = (),
    allocate: SizeName = "kv_rank",
    kv_dtypes: tuple[str, ...] = (),
    steps: int = 0,
    distil: tuple[int, ...] = (),
    out: Path | None = None,
) -> None:
    """Print each conversion's float32 loss on the first 2,048 tokens of each text, at a context of 512.

    Args:
        model: A Hub id or a model directory.
        texts: The texts to measure the loss on.
        data: The text for calibration and distillation. By default the built-in text.
        kv_heads: The KV head counts to convert to, by each method.
        kv_rank: The sizes of the latent caches to convert to.
        rope_head_dim: The sizes of the rotary key, for each rank. 0 expands the keys instead.
        bytes_per_token: The budgets to divide among the layers.
        allocate: The size that a budget chooses for each layer.
        kv_dtypes: The quantized caches with which the calibrated conversions are also measured.
        steps: Steps of distillation.
        distil: The KV head counts and ranks that are also distilled.
        out: A directory to save the calibrated conversions under.
    """
    original = jaxkv.load(model)

    def print_row(name: str, lm: jaxkv.LM, kv_dtype: typing.Any = None) -> None:
        config = lm.config.replace(dtype="float32")
        float32_lm = jaxkv.LM(config, lm.variables, lm.tokenizer, kv_dtype=kv_dtype)
        losses = (jaxkv.evaluate(float32_lm, text, context=512, max_tokens=2048).loss for text in texts)
        print(f"| {name} | {' | '.join(f'{loss:.4f}' for loss in losses)} |", flush=True)

    def create_converter(method: ConversionMethod = "calibrated", steps: int = 0) -> Converter:
        return Converter.from_model(original, data, None, ConversionConfig(method, steps), progress=True)

    print("| Conversion |", " | ".join(text.stem for text in texts), "|")
    print("|---" * (len(texts) + 1) + "|")
    print_row("original", original)
    converter = create_converter()
    for target in (
        *map(ConversionTarget, kv_heads),
        *(ConversionTarget(kv_rank=rank, rope_head_dim=x or None) for rank in kv_rank for x in rope_head_dim),
        *(ConversionTarget(bytes_per_token=budget, allocate=allocate) for budget in bytes_per_token),
    ):
        name = ",".join(f"{key}={value}" for key, value in to_table(target).items())
        print_row(name, lm := converter.convert_model(target, out and out / name))
        for kv_dtype in kv_dtypes:
            print_row(f"{name}, {kv_dtype}", lm, kv_dtype)
        if steps and target.sizes in distil:
            print_row(f"{name}, {steps} steps", create_converter(steps=steps).distill_model(lm).load())
        for method in typing.get_args(ConversionMethod)[1:] if target.kv_heads else ():
            print_row(f"{name}, {method}", create_converter(method).convert_model(target))


if __name__ == "__main__":
    tyro.cli(main)
