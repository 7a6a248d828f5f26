"""A tiny Hugging Face tokenizer with one token per character, and chat templates of several kinds."""

import string

import tokenizers

from jaxkv.data.tokenizers import HuggingFaceTokenizer
from jaxkv.huggingface.hub import import_transformers

SPECIAL_TOKENS = ["<s>", "</s>", "<end>", "<user>", "<tool>", "<assistant>", "<system>"]
SYMBOLS = [*SPECIAL_TOKENS, *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n", "▁"]
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ style }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<end> {% endfor %}" + PROMPT
)


def create_tokenizer(directory, template=TEMPLATE, merges=(), normalizer=None):
    """Its EOS token is `</s>`, and `TEMPLATE` ends a turn with `<end>`."""
    vocabulary = {token: index for index, token in enumerate([*SYMBOLS, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.normalizer, backend.decoder = normalizer, tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(directory)
    return HuggingFaceTokenizer(directory)


def create_record(*contents, **fields):
    """A conversation that alternates between the user and the assistant."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": messages, **fields}
