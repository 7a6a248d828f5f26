"""A model for lm-evaluation-harness. Importing this module registers it under the name "jaxkv"."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, warning_once

from jaxkv.config.load_options import LoadKwargs
from jaxkv.config.sources import Source
from jaxkv.config.validation import Table, TokenCount, validate_value
from jaxkv.data.tokenizers import get_tokenizer_fingerprint
from jaxkv.engine.generation import require_success
from jaxkv.engine.scoring import Score, score_pairs
from jaxkv.errors import ContextLengthError, JaxkvError
from jaxkv.lm import LM
from jaxkv.loading import ensure_loaded
from jaxkv.reporting.logs import logger
from jaxkv.reporting.progress import ProgressBar
from jaxkv.storage.hashing import hash_json

# The harness passes these to every model, with these values unless the user sets them.
_HARNESS_DEFAULTS = {"batch_size": 1, "max_batch_size": None, "device": "cuda:0"}


@register_model("jaxkv")
class HarnessLM(TemplateLM):
    """Tokenizes and truncates requests as the harness's transformers backend does."""

    def __init__(
        self,
        pretrained: LM | Source | None = None,
        *,
        max_length: int | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        **load_options: Unpack[LoadKwargs],
    ) -> None:
        """
        Args:
            pretrained: An `LM`, or a source for `jaxkv.load`, with `load_options` such as `kv_dtype`.
            max_length: The most tokens that the model reads at once. By default its own limit.
            chat_template_kwargs: Variables of the chat template, such as `enable_thinking`.
        """
        super().__init__()
        if pretrained is None:
            raise JaxkvError("the model arguments need pretrained=MODEL: a Hub id or a model directory")
        options: Table = dict(load_options)
        for name, default in _HARNESS_DEFAULTS.items():
            if (value := options.pop(name, None)) and str(value) != str(default):
                logger.warning(f"{name}={value} is ignored: set max_batch, or JAX_PLATFORMS for the device")
        max_length = validate_value("max_length", max_length, TokenCount | None)
        self.lm = lm = ensure_loaded(pretrained, **options).extend_context(max_length)
        if lm.tokenizer is None:
            raise JaxkvError("lm-eval tasks are text, and this model has no tokenizer")
        self.max_length = max_length or lm.max_length
        if self.max_length > lm.max_length:
            raise JaxkvError(f"max_length ({max_length}) exceeds this model's maximum of {lm.max_length}")
        self._tokenizer, self._template_variables = lm.tokenizer, dict(chat_template_kwargs or {})
        self.tokenizer: Any = getattr(lm.tokenizer, "pretrained", None)  # the harness reads its template

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        for token in (self._tokenizer.start_id, self.eot_token_id):
            if token is not None:
                return token
        raise JaxkvError("this task has an empty context, and the model has no BOS or EOS token for it")

    @property
    def tokenizer_name(self) -> str:
        """Identifies the harness's cached requests, which contain the rendered chat template."""
        template = getattr(self.tokenizer, "chat_template", None)
        return hash_json([get_tokenizer_fingerprint(self._tokenizer), template, self._template_variables])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._tokenizer.encode(string, special=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: Sequence[Table], add_generation_prompt: bool = True) -> str:
        if not getattr(self.tokenizer, "chat_template", None):
            raise JaxkvError("apply_chat_template needs a chat template, and this model has none")
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_variables,
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        # The continuation's last token is not an input of the model.
        pairs = [(self._truncate(context, len(tokens) - 1), tokens) for _, context, tokens in requests]
        results = {}
        for index, score in self._score_pairs(pairs, disable_tqdm):
            results[index] = score.logprob, score.is_greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        indices, pairs, totals = [], [], [0.0] * len(requests)
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for pair in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                indices.append(index)
                pairs.append(make_disjoint_window(pair))
        for pair_index, score in self._score_pairs(pairs, disable_tqdm):
            totals[indices[pair_index]] += score.logprob
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        tables, texts = [self._create_prompt_table(*request.args) for request in requests], []
        # The harness seeds `random`, so its --seed makes sampling reproducible.
        completions = self.lm.completions(tables, seed=random.getrandbits(32))
        with ProgressBar("generating", len(tables), visible=not disable_tqdm) as bar:
            for completion, table, request in zip(completions, tables, requests, strict=True):
                require_success(self.lm, completion)
                # Unlike `completion.text`, this is decoded without the prompt, as in the other backends.
                text = self._tokenizer.decode(completion.tokens)
                texts.append(postprocess_generated_text(text, table["stop"], think_end_token=None))
                self.cache_hook.add_partial("generate_until", request.args, texts[-1])
                bar.update(len(texts), f"{completion.stats.decode_speed:,.0f} tokens/s")
        return texts

    def _create_prompt_table(self, context: str, generation_kwargs: Table) -> Table:
        """Translate a task's `generation_kwargs`. `generate` rejects those that it does not know."""
        settings = normalize_gen_kwargs(generation_kwargs)
        token_count, stop = settings.pop("max_gen_toks"), settings.pop("until")
        if not settings.pop("do_sample"):
            settings["temperature"] = 0
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        eos_id = self.eot_token_id
        return {
            "prompt": self._truncate(self.tok_encode(context) or [self.prefix_token_id], token_count),
            "max_new_tokens": token_count,
            "stop": [string for string in stop if string],
            "eos_ids": [*self.lm.defaults.eos_ids, *([] if eos_id is None else [eos_id])],
            **settings,
        }

    def _truncate(self, context: list[int], reserved_count: int) -> list[int]:
        """The longest suffix of `context` that leaves `reserved_count` positions of `max_length`."""
        if (length := self.max_length - reserved_count) < 1:
            raise ContextLengthError(
                f"a request's {reserved_count} output tokens leave no context in max_length={self.max_length}"
            )
        if len(context) > length:
            warning_once(logger, f"contexts are truncated on the left to fit max_length={self.max_length}")
        return context[-length:]

    def _score_pairs(
        self, pairs: Sequence[tuple[list[int], list[int]]], is_quiet: bool
    ) -> Iterator[tuple[int, Score]]:
        with ProgressBar("scoring", len(pairs), visible=not is_quiet) as bar:
            for count, result in enumerate(score_pairs(self.lm, pairs), 1):
                yield result
                bar.update(count, "")
