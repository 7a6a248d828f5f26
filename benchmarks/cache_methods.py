"""Prints the tables of bytes, loss, recall and speed in docs/eviction.md."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import jaxkv
from jaxkv.benchmarking.timing import time_decode, time_prefill
from jaxkv.config.training import parse_settings
from jaxkv.evaluation.intervals import compute_mean_margin
from jaxkv.evaluation.recall_tasks import SampleFactory

_CONTINUATION_LENGTH = 128
_SPEED_BATCH, _SPEED_CONTEXT = 8, 4096


def main(
    model: str,
    variants: list[str],
    data: Path | None = None,
    context: int = 1024,
    samples: int = 10,
    questions: int = 20,
    prefill: bool = False,
) -> None:
    """Print a row for each variant: with `data` its loss and recall, and otherwise its bytes and speed.

    Args:
        model: A Hub id or a model directory.
        variants: Options of `jaxkv.load`, as in "kv_dtype=int4 eviction=snapkv". With an `eviction`, the
            budget is a quarter of the context. `model=DIRECTORY` selects another model. The first variant
            is the baseline.
        data: The filler of the multi-key task. The loss is that of its 128 tokens after each context.
        context: Tokens in each context.
        samples: The number of contexts.
        questions: The number of questions on each.
        prefill: Also time the prefill of one prompt, with its compression.
    """

    def load_variant(variant: str, context: int, dtype: str) -> jaxkv.LM:
        options: dict[str, Any] = {"kv_dtype": "bfloat16", **parse_settings(variant.split())}
        budget = context // 4 if "eviction" in options else None
        return jaxkv.load(options.pop("model", model), dtype=dtype, kv_budget=budget, **options)

    baseline = None
    for variant in variants:
        if data is None:
            lm = load_variant(variant, _SPEED_CONTEXT, "bfloat16")
            megabytes = lm.get_cache_layout(_SPEED_BATCH, _SPEED_CONTEXT).nbytes / 1e6
            columns = [f"{megabytes:.1f} MB", f"{time_decode(lm, _SPEED_BATCH, _SPEED_CONTEXT, 8):.1f}"]
            columns += [f"{time_prefill(lm, 1, _SPEED_CONTEXT):.0f}"] if prefill else []
        else:
            lm = load_variant(variant, context, "float32")
            filler = lm.encode(data.read_text(encoding="utf-8"))
            factory = SampleFactory(lm.tokenizer, lm.config.vocab_size, filler, context, questions, seed=1)
            results = np.array([measure_sample(lm, factory, index) for index in range(samples)]).T
            baseline = results if baseline is None else baseline
            columns = [
                f"{values.mean():.3f} ({x.mean():+.3f} ± {compute_mean_margin(x, range(samples)) or 0:.3f})"
                for values, x in zip(results, results - baseline, strict=True)
            ]
        print(f"| {variant or 'full'} | {' | '.join(columns)} |", flush=True)


def measure_sample(lm: jaxkv.LM, factory: SampleFactory, index: int) -> tuple[float, float]:
    """The loss on the text that follows one context, and the accuracy on its questions."""
    sample = factory.create_sample("multi-key", index)
    # In the same sample with negated filler indices for tokens, the minimum locates the filler's end.
    indexed_factory = dataclasses.replace(factory, filler=-np.arange(len(factory.filler)))
    end = 1 - min(indexed_factory.create_sample("multi-key", index).context)
    continuation = factory.filler[end : end + _CONTINUATION_LENGTH].tolist()
    text_score, *scores = lm.score(
        sample.context, [continuation, *(x.prompt + x.answer for x in sample.questions)]
    )
    is_correct = [
        all(score.token_is_greedy[len(question.prompt) :])
        for question, score in zip(sample.questions, scores, strict=True)
    ]
    return -float(np.mean(text_score.token_logprobs)), float(np.mean(is_correct))


if __name__ == "__main__":
    tyro.cli(main)
