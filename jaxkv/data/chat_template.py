"""Renders a conversation with a chat template, and finds the tokens that the assistant generates.

Each reply is rendered as the last message, after the prompt that generation would give it. That needs no
`{% generation %}` tag, and is also correct for a template that rewrites earlier turns.
"""

import contextlib
import copy
import datetime
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxkv.data.chat_records import ChatExample
from jaxkv.data.messages import Message
from jaxkv.data.tokenizers import HuggingFaceTokenizer
from jaxkv.errors import JaxkvError

_DEFAULT_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
_PLACEHOLDER: Message = {"role": "assistant", "content": "\ue000"}  # a private-use character
_USER_MESSAGE: Message = {"role": "user", "content": "Hello"}
_TOOL_MESSAGE: Message = {"role": "tool", "content": "Hello"}
_TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
_MIN_LOCAL_REPLIES = 8  # with fewer, rendering each reply's whole history is as fast

type _Span = tuple[int, int]  # in characters


def add_default_template(tokenizer: HuggingFaceTokenizer) -> HuggingFaceTokenizer:
    """A copy of `tokenizer` with a plain chat template, which needs no new tokens."""
    result = copy.copy(tokenizer)
    result.pretrained = copy.copy(tokenizer.pretrained)
    result.pretrained.chat_template = "{{ bos_token }}" * (tokenizer.bos_id is not None) + _DEFAULT_TEMPLATE
    return result


def count_common_prefix(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


class ChatEncoder:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self.tokenizer = tokenizer
        special_tokens = sorted(tokenizer.special_ids, key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._turn_suffix, self._missing_end_token = self._find_turn_ending()

    def encode(self, example: ChatExample) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and the loss mask of each sequence. Replies share one unless the template rewrites them."""
        indices = example.list_reply_indices()
        if len(indices) >= _MIN_LOCAL_REPLIES:
            with contextlib.suppress(JaxkvError):  # the loop below reports it for the whole history
                if rendered := self._render_locally(example, indices):
                    yield self._tokenize(*rendered)
                    return
        text, spans = "", list[_Span]()
        for index in indices:
            prompt, reply = self._render_reply(example.messages[: index + 1], example.template_variables)
            if not prompt.startswith(text):
                yield self._tokenize(text, spans)
                spans = []
            text = prompt + reply
            spans.append((len(prompt), len(text)))
        if spans:
            yield self._tokenize(text, spans)

    def _render_locally(self, example: ChatExample, indices: list[int]) -> tuple[str, list[_Span]] | None:
        """The text and the spans of the replies at `indices` in linear time, if the template only appends.

        Each later turn is rendered as if it followed the first reply. The result is None unless their
        concatenation equals the rendering of the whole conversation.
        """
        messages, variables = example.messages, example.template_variables
        first_messages = messages[: indices[0] + 1]
        parts = list(self._render_reply(first_messages, variables))  # prompts and replies alternate
        first_text = "".join(parts)
        for previous, index in itertools.pairwise(indices):
            prompt, reply = self._render_reply(first_messages + messages[previous + 1 : index + 1], variables)
            if not prompt.startswith(first_text):
                return None
            parts += prompt.removeprefix(first_text), reply
        if ("".join(parts[:-1]), parts[-1]) != self._render_reply(messages[: indices[-1] + 1], variables):
            return None
        offsets = list(itertools.accumulate(map(len, parts)))
        return "".join(parts), list(zip(offsets[::2], offsets[1::2], strict=True))

    def _render_reply(self, messages: Sequence[Message], variables: Mapping[str, object]) -> tuple[str, str]:
        """The prompt for the last message, and what follows it up to and including the end-of-turn token."""
        *history, message = messages
        prompt = self._render(history, variables, add_generation_prompt=True)
        text, start = self._render(messages, variables), len(prompt)
        if not text.startswith(prompt):  # such as a system message that moves to the last user turn
            if prompt.rstrip().endswith("<think>"):
                raise JaxkvError(
                    f"the model's chat template opens <think> in the prompt for message {len(messages)}, but "
                    "renders that message without it: add the reasoning, set enable_thinking to false in "
                    "chat_template_kwargs, or tokenize the record as input_ids and labels"
                )
            start = count_common_prefix(text, self._render([*history, _PLACEHOLDER], variables))
        end_token = self._missing_end_token
        if end_token and "tool_calls" in message:
            end_token = self._find_next_token(_TOOL_MESSAGE) or end_token
        reply = text[start:].removesuffix(self._turn_suffix) + end_token
        # A template may change whitespace, and the generation prompt may include the start of the content.
        rendered = "".join((prompt[-len("<think>\n\n") :] + reply).split())
        for expected in _list_required_texts(message):
            if "".join(expected.split()) not in rendered:
                raise JaxkvError(
                    f"the model's chat template omits or rewrites {expected!r:.60} in message {len(messages)}"
                )
        return prompt, reply

    def _find_turn_ending(self) -> tuple[str, str]:
        """The text after a last reply's end-of-turn token, and that token if the template omits it."""
        suffix = self._render([_USER_MESSAGE, _PLACEHOLDER], {}).rpartition(_PLACEHOLDER["content"])[2]
        if match := self._special_token.search(suffix):
            return suffix[match.end() :], ""
        if end_token := self._find_next_token(_USER_MESSAGE) or self.tokenizer.pretrained.eos_token:
            return suffix[len(suffix.rstrip()) :], end_token
        raise JaxkvError(
            "the model's chat template ends a turn with no special token, and it has no EOS token"
        )

    def _find_next_token(self, message: Message) -> str | None:
        """The special token that starts `message` after a reply. In GLM's template it also ends the reply."""
        text = self._render([_USER_MESSAGE, _PLACEHOLDER, message], {})
        match = self._special_token.match(text.rpartition(_PLACEHOLDER["content"])[2].lstrip())
        return match[0] if match else None

    def _render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, object],
        add_generation_prompt: bool = False,
    ) -> str:
        pretrained = self.tokenizer.pretrained
        try:
            text = pretrained.apply_chat_template(
                messages,
                chat_template=_freeze_date(pretrained.get_chat_template(tools=variables.get("tools"))),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
            text.encode()  # rejects a lone surrogate
        except Exception as error:  # a template can raise any exception
            raise JaxkvError(f"the model's chat template rejected its messages: {error}") from None
        return text

    def _tokenize(self, text: str, spans: list[_Span]) -> tuple[np.ndarray, np.ndarray]:
        """A token is in the loss if it overlaps a span."""
        encoding = self.tokenizer.pretrained(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, (starts, ends) = np.array(encoding["input_ids"]), np.array(encoding["offset_mapping"]).T
        span_starts, span_ends = np.array(spans).T
        return ids, np.searchsorted(span_starts, ends) > np.searchsorted(span_ends, starts, "right")


@functools.lru_cache(maxsize=8)
def _freeze_date(template: str) -> str:
    """A template that prints today's date would change the tokens, so a run could not resume a day later."""
    return re.sub(
        r"""strftime_now\((["'])(.*?)\1\)""", lambda x: repr(_TEMPLATE_DATE.strftime(x[2])), template
    )


def _list_required_texts(message: Message) -> list[str]:
    """What a rendered reply must contain: the names of its tool calls, or else its content."""
    if "tool_calls" not in message:
        return [message["content"]]
    functions = [call.get("function", call) for call in message["tool_calls"] if isinstance(call, Mapping)]
    return [str(function.get("name", "")) for function in functions if isinstance(function, Mapping)]
