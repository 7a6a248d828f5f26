"""Translates between `Settings` and transformers' generation_config.json."""

import json
from pathlib import Path

from jaxkv.config.files import read_json
from jaxkv.config.generation import Settings
from jaxkv.config.validation import Table, drop_unset, to_table
from jaxkv.errors import JaxkvError

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_SAME_KEYS = ("repetition_penalty", "max_new_tokens", "max_length", "min_new_tokens", "suppress_tokens")
# The fields that change transformers' output and have no equivalent here, with the value that disables each.
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        (
            *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "max_time"),
            *("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"),
            *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
            *("token_healing", "watermarking_config", "penalty_alpha", "dola_layers"),
        )
    ),
}
_UNSUPPORTED_SAMPLING_KEYS = {"typical_p": 1, "top_h": None, "epsilon_cutoff": None, "eta_cutoff": None}
_DEFAULT_MAX_LENGTH = 20  # transformers' default, which old versions wrote into every file
_EXTENSION_KEY = "jaxkv"  # holds the settings that transformers has no field for


def read_generation_config(directory: Path, hf_config: Table) -> Settings:
    path = directory / "generation_config.json"
    table = drop_unset(read_json(path)) if path.is_file() else {}
    settings = {key: table.get(key) for key in (*_SAMPLING_KEYS, *_SAME_KEYS)}
    sources = table, hf_config, hf_config.get("text_config") or {}
    settings["eos_ids"] = next(
        (x["eos_token_id"] for x in sources if x.get("eos_token_id") is not None), None
    )
    settings["stop"] = table.get("stop_strings")
    if settings["max_length"] == _DEFAULT_MAX_LENGTH:
        settings["max_length"] = None
    if is_greedy := table.get("do_sample") is False:
        settings["temperature"] = 0
    unsupported = {
        key: table[key]
        for key, neutral in (_UNSUPPORTED_KEYS | ({} if is_greedy else _UNSUPPORTED_SAMPLING_KEYS)).items()
        if table.get(key, neutral) != neutral and (table[key] or key.endswith("_token_id"))
    }
    settings["unsupported"] = json.dumps(unsupported) if unsupported else None
    try:
        if not isinstance(extension := table.get(_EXTENSION_KEY, {}), dict):
            raise JaxkvError(f'"{_EXTENSION_KEY}" must be an object')
        return Settings().with_changes(settings | extension)
    except JaxkvError as error:
        raise JaxkvError(f"{path if table else directory / 'config.json'}: {error}") from None


def export_generation_config(defaults: Settings) -> Table:
    """The contents of generation_config.json. A top_k of 0 is written, since transformers defaults to 50."""
    settings, base_settings = to_table(defaults), to_table(Settings())
    # transformers rejects sampling fields beside `"do_sample": false`.
    keys = (*_SAME_KEYS, *(_SAMPLING_KEYS if defaults.temperature else ()))
    table = {key: settings.pop(key, None) for key in keys} | json.loads(settings.pop("unsupported", "{}"))
    table |= {"do_sample": bool(defaults.temperature), "stop_strings": settings.pop("stop") or None}
    extension = {
        k: x for k, x in settings.items() if k not in ("eos_ids", "temperature") and x != base_settings.get(k)
    }
    return drop_unset(table | {_EXTENSION_KEY: extension or None})
