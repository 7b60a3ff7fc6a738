"""What the fields of a request ask for, under the names of OpenAI's API, vLLM's and transformers'.

Each is applied, or asks for nothing that would change the answer, or is refused.
"""

import json
from dataclasses import replace
from typing import Any

from ep_moe.engine import SamplingParams
from ep_moe.hf.chat.messages import read_chat

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"
_URLS = {CHAT_URL: "messages", TEXT_URL: "prompt"}

# By the keyword of `SamplingParams`, the fields that set it.
_NAMES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "ignore_eos")},
    **{name: (name,) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")},
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    "n": ("n", "num_return_sequences"),
    "stop": ("stop", "stop_strings", "stop_sequences"),
    "json_schema": ("json_schema", "response_format", "guided_json", "structured_outputs"),
    "top_logprobs": ("top_logprobs",),
}
_INTEGERS = {"max_tokens": 0, "min_tokens": 0, "n": 1, "top_logprobs": 0, "top_k": -1, "seed": -(2**63)}  # the least
_RANGES = {  # OpenAI's, which are narrower than the Engine's
    "temperature": (0, 2),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "n": (1, 128),
    "top_logprobs": (0, 20),
}
_MOST_BIASES = 1024
_LOGPROBS = ("logprobs", "prompt_logprobs")  # true, or the number of alternatives to list beside each token
PROMPT_FIELDS = ("prompt", "messages", "tools", "chat_template_kwargs")
TEMPLATE_FIELDS = ("documents", "reasoning_effort", "enable_thinking")  # servers hand them to the chat template
_CHAT_FORM = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
_CHECKED = ("do_sample", "tool_choice", "parallel_tool_calls", "echo")  # against the other fields

# Fields that we cannot apply, each with the values that ask for nothing. So do null, "", [] and {}.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "routed_experts_prompt_start"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "include_reasoning"), (True,)),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none", "auto"),
    "thinking_token_budget": (-1,),
    **dict.fromkeys(
        (
            *("repetition_detection", "suffix", "functions", "audio"),
            *("allowed_token_ids", "bad_words", "bad_words_ids", "logits_processors"),
            *("structural_tag", "guided_regex", "guided_choice", "guided_grammar"),
            *("logprob_token_ids", "truncate_prompt_tokens", "prompt_embeds", "chat_template"),
            *("web_search_options", "moderation", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"),
            *("extra_body", "sampling_params", "generation_config", "generation_kwargs"),
        ),
        (),
    ),
}
# They label a request, say how a server should handle it, or only qualify a field that is refused.
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "request_id", "session_id", "safety_identifier", "store", "service_tier"),
    *("priority", "prediction", "stream", "stream_options", "stream_interval", "return_token_ids", "cache_salt"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("truncation_side", "media_io_kwargs", "mm_processor_kwargs", "return_mm_kwargs"),
)
_SAMPLING = [name for names in _NAMES.values() for name in names]
SETTINGS = {*_SAMPLING, *_LOGPROBS, *TEMPLATE_FIELDS, *_CHAT_FORM, *_CHECKED, *_NEUTRAL}


def fields_of_body(url: Any, body: dict[str, Any]) -> dict[str, Any]:
    """The fields that ask for something, of a request to `url`. Raises ValueError, as all functions here do."""
    if url not in list(_URLS) or body.get(_URLS[url]) is None:
        expected = " or ".join(f'{path} with "{name}"' for path, name in _URLS.items())
        raise ValueError(f'"url" is {_as_json(url)}, expected {expected} in the body')
    fields = {name: value for name, value in body.items() if name not in _WITHOUT_EFFECT and value is not None}
    if unknown := [name for name in fields if name not in SETTINGS and name not in PROMPT_FIELDS]:
        raise ValueError(f"the body has {_as_json(unknown[0])}, which is no setting that ep-moe knows")
    if fields.get("prompt_logprobs", False) is not False:
        raise ValueError(f'"prompt_logprobs" has no place in the response: use {TEXT_URL} with "echo" and "logprobs"')
    fields = with_checked_prompt(fields)
    if _URLS[url] not in fields:
        raise ValueError(f'"prompt" is {_as_json(body["prompt"])}, expected a string or a list of token ids')
    return fields


def with_checked_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with either "messages", or a "prompt" of text or token ids."""
    if ("prompt" in fields) == ("messages" in fields):
        raise ValueError('expected an object with either "prompt" or "messages"')
    fields, given = dict(fields), fields.get("prompt")
    if isinstance(given, list) and all(isinstance(item, dict) for item in given):  # TRL's form
        fields["messages"] = fields.pop("prompt")
    if "messages" in fields:
        read_chat(fields["messages"])
    elif not (isinstance(given, str) or (isinstance(given, list) and all(type(item) is int for item in given))):
        raise ValueError(f'"prompt" is {given!r:.40}, expected a string, a list of messages or a list of token ids')
    return fields


def params_of(fields: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    """`defaults` hold wherever the fields say nothing."""
    own = sampling_of(fields, defaults.temperature)
    if fields.get("echo") and (own.get("logprobs", defaults.logprobs) or own.get("max_tokens") == 0):
        own["prompt_logprobs"] = True
    try:
        return replace(defaults, **own)
    except TypeError as error:
        raise ValueError(str(error)) from error


def sampling_of(fields: dict[str, Any], temperature: float) -> dict[str, Any]:
    """As keywords of `SamplingParams`, which checks their values further. `temperature` is the default one."""
    for name, value in fields.items():
        if name in _NEUTRAL and value not in (*_NEUTRAL[name], "", [], {}):
            raise _unsupported(fields, name)
    documents = fields.get("documents") or []
    if not (isinstance(documents, list) and all(isinstance(document, dict) for document in documents)):
        raise ValueError(f'"documents" is {_as_json(documents)}, expected a list of objects for the chat template')
    own: dict[str, Any] = {}
    for keyword, names in _NAMES.items():
        for name in (given := [name for name in names if name in fields]):
            value = _value(keyword, name, fields[name])
            if own.setdefault(keyword, value) != value and len(given) > 1:
                raise ValueError(f'"{given[0]}" and "{name}" differ, but set the same thing')
    own |= _logprobs(fields, own.get("top_logprobs"))
    if fields.get("echo", False) not in ((False, True) if "prompt" in fields else (False,)):
        raise _unsupported(fields, "echo")
    temperature = own.get("temperature", temperature)
    if fields.get("do_sample", bool(temperature)) != bool(temperature):
        raise ValueError(f'"do_sample" is {_as_json(fields["do_sample"])}, but the temperature is {temperature}')
    if fields.get("tool_choice", "auto") not in (["auto"] if fields.get("tools") else ["auto", "none"]):
        raise _unsupported(fields, "tool_choice")
    if fields.get("tools") and fields.get("parallel_tool_calls", True) is not True:
        raise _unsupported(fields, "parallel_tool_calls")
    return own


def logit_bias_of(given: Any) -> dict[int, float]:
    """From JSON, whose keys are strings."""
    if not isinstance(given, dict):
        raise ValueError(f'"logit_bias" is {_as_json(given)}, expected an object from token ids to numbers')
    if len(given) > _MOST_BIASES:
        raise ValueError(f'"logit_bias" has {len(given):,} entries, expected at most {_MOST_BIASES}')
    for token, bias in given.items():
        if not (token.isdecimal() and len(token) < 10 and type(bias) in (int, float) and -100 <= bias <= 100):
            raise ValueError(f'"logit_bias" holds {_as_json({token: bias})}, expected a token id with -100 to 100')
    return {int(token): bias for token, bias in given.items()}


def _value(keyword: str, name: str, value: Any) -> Any:
    """The field `name`, as the keyword takes it."""
    if keyword in _INTEGERS:
        if type(value := _as_integer(value)) is not int:
            raise ValueError(f'"{name}" is {_as_json(value)}, expected an integer')
        if value < _INTEGERS[keyword]:
            raise ValueError(f'"{name}" is {_as_json(value)}, expected at least {_INTEGERS[keyword]}')
    if keyword in _RANGES and type(value) in (int, float):
        low, high = _RANGES[keyword]
        if not low <= value <= high:
            raise ValueError(f'"{name}" is {_as_json(value)}, outside {low} to {high}')
    match keyword:
        case "top_k":
            return max(value, 0)  # -1 is vLLM's way to keep all
        case "stop":
            return [] if value == "" else [value] if isinstance(value, str) else value
        case "logit_bias":
            return None if value in ("", []) else logit_bias_of(value)
        case "json_schema":
            return _schema(name, value)
    return value


def _schema(name: str, value: Any) -> Any:
    match name, value:
        case (_, "" | []) | ("response_format", {"type": "text"}):
            return None
        case "json_schema" | "guided_json", _:
            return value
        case "response_format", {"type": "json_object", **others} if not others:
            return {"type": "object"}
        case "response_format", {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case "structured_outputs", {"json": schema, **others} if not any(others.values()):
            return schema
    if value == {}:
        return None
    forms = '{"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": ...}}'
    expected = forms if name == "response_format" else '{"json": ...}'
    raise ValueError(f'"{name}" is {_as_json(value)}, expected {expected}')


def _logprobs(fields: dict[str, Any], top_logprobs: int | None) -> dict[str, Any]:
    own: dict[str, Any] = {"logprobs": True} if top_logprobs else {}
    for name in _LOGPROBS:
        if isinstance(value := fields.get(name), bool):
            own[name] = value
        elif value is not None:
            own[name], count = True, _value("top_logprobs", name, value)
            if count and top_logprobs not in (None, 0, count):
                raise ValueError(f'"{name}" is {count}, but another field asks for {top_logprobs} alternatives')
            top_logprobs = own["top_logprobs"] = count or top_logprobs or 0
    if fields.get("logprobs") is False:
        if fields.get("top_logprobs"):
            raise ValueError('"top_logprobs" needs "logprobs" to be true')
        own.setdefault("top_logprobs", 0)
    return own


def _as_integer(value: Any) -> Any:
    """pandas writes a column of integers that has gaps as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unsupported(fields: dict[str, Any], name: str) -> ValueError:
    return ValueError(f'"{name}" is {_as_json(fields[name])}, which ep-moe cannot apply')


def _as_json(value: Any) -> str:
    return f"{json.dumps(value):.40}"
